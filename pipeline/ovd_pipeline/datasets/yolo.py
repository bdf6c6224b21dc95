"""YOLO folders: a data.yaml or a class list, and a text file of boxes for each image.

Boxes are left as fractions of the image, whose size is known only once it is decoded.
"""

import posixpath
import re
from collections.abc import Iterator
from typing import Any

import yaml

from ovd_manifests.classes import ClassRecord
from ovd_manifests.errors import UserError
from ovd_manifests.images import is_image_name
from ovd_manifests.records import Box, ImageRecord, ObjectRecord
from ovd_manifests.skipped import Skip
from ovd_manifests.store import Store
from ovd_manifests.walking import walk
from ovd_pipeline.datasets.exports import YOLO_CLASS_LISTS, yolo_root
from ovd_pipeline.datasets.source import Source, read_text
from ovd_pipeline.datasets.splits import choose_split, standard_split

_DRAWN = re.compile(r"(-inspect/preview-\d+|\.boxes)\.jpg$")
Files = dict[str, str]  # each file's path, by its name within the dataset


def read_yolo(path: str, split: str | None, image_folders: list[str]) -> Source:
    files = _gather_files([yolo_root(path), *image_folders])
    config = _list_config(path, files) if path.endswith(YOLO_CLASS_LISTS) else _yaml_config(path)
    names = config["names"]
    labels = {
        str(key): str(label)
        for key, label in (names.items() if isinstance(names, dict) else enumerate(names))
    }
    rows = {key: row for row, key in enumerate(labels)}
    splits = [key for key in config if config[key] and standard_split(key) in ("", "train", "val", "test")]
    entries = config[choose_split(splits, split, path)]
    entries = entries if isinstance(entries, list) else [entries]
    listed = [name for entry in entries for name in _members(files, str(entry), config.get("path") or "")]
    image_names = list(dict.fromkeys(name for name in listed if _is_member(name, files)))
    label_files = {name: _label_file(name, files) for name in image_names}
    if not any(label_files.values()):
        raise UserError(
            f"{path}: found {len(image_names)} images under {entries}, and no label files for them "
            "(expected images/NAME.jpg with labels/NAME.txt)"
        )

    def images() -> Iterator[ImageRecord]:
        for name, label_file in label_files.items():
            objects = []
            for number, key, box in (
                _read_labels(files[label_file], rows, "kpt_shape" in config) if label_file else ()
            ):
                objects.append(ObjectRecord(f"{name}:{number}", [labels[key]], [rows[key]], box))
            yield ImageRecord(name, name, 0, 0, objects)

    classes = [ClassRecord(key, label, label) for key, label in labels.items()]
    return Source(images(), classes, tuple(_orphans(files, set(filter(None, label_files.values())))))


def _gather_files(folders: list[str]) -> Files:
    """A further folder is the dataset's root if it has labels, and otherwise its `images`."""
    files: Files = {}
    for number, folder in enumerate(dict.fromkeys(Store(folder).location for folder in folders)):
        names = [name for name, _ in walk(Store(folder))]
        prefix = "images/" if number and not any(name.endswith(".txt") for name in names) else ""
        files = {prefix + name: f"{folder}/{name}" for name in names} | files
    return files


def _yaml_config(path: str) -> dict[str, Any]:
    try:
        config = yaml.load(read_text(path), yaml.BaseLoader)  # all text: a class may be called "no"
    except yaml.YAMLError as error:
        raise UserError(f"{path} is not valid YAML: {error}") from None
    if not isinstance(config, dict) or not isinstance(config.get("names"), list | dict):
        raise UserError(f"{path} has no list of class `names`")
    return config


def _list_config(path: str, files: Files) -> dict[str, Any]:
    """Label Studio and CVAT write a class list instead of a data.yaml; the folders tell the splits."""
    splits: dict[str, list[str]] = {}
    for folder in sorted({posixpath.dirname(name) for name in files if _is_member(name, files)}):
        words = [
            word for word in re.split(r"[/_]", folder) if standard_split(word) in ("train", "val", "test")
        ]
        splits.setdefault(words[0] if words else "", []).append(folder or ".")
    return {"names": read_text(path).strip().splitlines(), **splits}


def _members(files: Files, entry: str, base: str) -> list[str]:
    """The files that a split's entry means: a folder, an image, or a text file that lists images.

    Entries name places on the exporting machine (`../train/images`, `C:\\sets\\train`), so the longest
    ending that exists here is taken.
    """
    parts = [part for part in f"{base}/{entry}".replace("\\", "/").split("/") if part not in ("", ".", "..")]
    endings = ["/".join(parts[start:]) for start in range(len(parts))]
    if is_image_name(entry):
        return [next((ending for ending in endings if ending in files), endings[0])]
    for ending in endings:
        if ending in files:
            lines = [line.strip() for line in read_text(files[ending]).splitlines()]
            return [name for line in lines if is_image_name(line) for name in _members(files, line, "")]
        if inside := sorted(name for name in files if name.startswith(f"{ending}/")):
            return inside
    if entry.strip("./"):
        raise UserError(
            f"the YOLO file names '{entry}', which is not beside it: give its dataset's folder with --images"
        )
    return sorted(files)


def _is_member(name: str, files: Files) -> bool:
    """Any image but those that `inspect` and `detect` draw, when they are run inside the export."""
    return is_image_name(name) and not (_DRAWN.search(name) and _label_file(name, files) is None)


def _label_file(image: str, files: Files) -> str | None:
    beside = posixpath.splitext(image)[0] + ".txt"
    in_labels = "/labels/".join(f"/{beside}".rsplit("/images/", 1))[1:]
    return next((name for name in (in_labels, beside) if name in files), None)


def _read_labels(path: str, rows: dict[str, int], has_keypoints: bool) -> Iterator[tuple[int, str, Box]]:
    """A line is a class, then a centre and size (and a score or keypoints), or the corners of a polygon."""
    for number, line in enumerate(read_text(path).splitlines(), 1):
        if not line.strip():
            continue
        try:
            key, *values = map(float, line.split())
        except ValueError:
            raise UserError(f"{path}, line {number}: expected numbers, found '{line[:60]}'") from None
        values = values[:4] if has_keypoints else values
        if f"{key:g}" not in rows:
            raise UserError(f"{path}, line {number}: class {key:g} is not among the {len(rows)} names")
        if len(values) < 4 or (len(values) > 5 and len(values) % 2) or max(values[:4]) > 2:
            raise UserError(
                f"{path}, line {number}: expected a box or polygon in fractions of the image's size"
            )
        if len(values) <= 5:
            x, y, width, height = values[:4]
            yield number, f"{key:g}", (x - width / 2, y - height / 2, width, height)
        else:
            xs, ys = values[::2], values[1::2]
            yield number, f"{key:g}", (min(xs), min(ys), max(xs) - min(xs), max(ys) - min(ys))


def _orphans(files: Files, used: set[str]) -> Iterator[Skip]:
    """Boxes in the split's label folders whose image is not in the export."""
    folders = {posixpath.dirname(name) for name in used}
    owned = {_label_file(name, files) for name in files if is_image_name(name)}
    for name in sorted(files.keys() - owned):
        if name.endswith(".txt") and posixpath.dirname(name) in folders:
            for number, line in enumerate(read_text(files[name]).splitlines(), 1):
                if re.fullmatch(r"\s*\d+(\s+[-+.\deE]+){4,}\s*", line):
                    yield Skip(name, f"{name}:{number}", "missing image")
