"""What a YOLO dataset says of itself, in a data.yaml, in Darknet's obj.data or in a bare list of classes."""

import math
import posixpath
import re
from typing import Any, NamedTuple

from ovd_manifests.bounded_yaml import parse_yaml
from ovd_manifests.errors import UserError
from ovd_manifests.store import Store
from ovd_pipeline.datasets.source import read_lines, read_text
from ovd_pipeline.datasets.splits import SPLITS, standard_split

_CLASS_LIST = re.compile(
    r"(classes|labels|class_names|class_list|predefined_classes)\.txt|.+\.(names|labels)"
)
_NO_NAME = re.compile(r"|(#\s|```|sep=|\").+|```|.+[,;]")  # blank, a comment, or a spreadsheet's doing
_IMAGE_FOLDER = re.compile(r"(?i)(.*/|^)(?:jpeg)?images(/.*|$)")
Classes = dict[str, str]  # labels, by the number that label files give them


class Config(NamedTuple):
    classes: Classes = {}  # none: a list of classes has them
    splits: dict[str, list[str]] = {}  # the folders, lists or images of each, as written
    base: str = ""  # where those paths start
    keypoint_numbers: int | None = None  # after each box; 0 says that there are none


def is_class_list(path: str) -> bool:
    return bool(_CLASS_LIST.fullmatch(posixpath.basename(path).lower()))


def is_yolo_yaml(path: str) -> bool:
    """A YOLO data.yaml lists splits or classes; a manifest names its annotations or extends another."""
    text = Store(path).read("").decode("utf-8-sig", errors="replace").replace("\0", "")
    keys = {standard_split(key) for key in re.findall(r"(?:^|[{,])\W*?(\w+)[\"']?\s*:", text, re.M)}
    return bool(keys & {*SPLITS, "nc", "names"}) and not keys & {"annotations", "extends"}


def yolo_root(path: str) -> str:
    """The dataset's folder, from that or from a file in it. labelImg keeps its classes among the labels."""
    if not Store(path).is_file():
        return path
    folder = posixpath.dirname(path)
    return posixpath.dirname(folder) if is_class_list(path) and folder.endswith("/labels") else folder


def labels_twin(path: str) -> str:
    """The same path with its last `images` folder changed to `labels`."""
    return _IMAGE_FOLDER.sub(r"\1labels\2", path)


def read_config(path: str) -> Config:
    if path.lower().endswith((".yaml", ".yml")):
        return _yaml_config(path)
    if path.endswith(".data"):
        pairs = (line.partition("=") for line in read_lines(path))
        return Config(splits=_splits({key.strip(): value.strip() for key, _, value in pairs}, path))
    return Config()


def read_class_list(path: str) -> Classes:
    """A label a line, counted from 0, unless the lines count themselves: `0 cat`."""
    lines = [line.strip() for line in read_text(path).strip().splitlines()]
    if not lines:
        raise UserError(f"{path} is empty: give it a class's name on each line")
    for line in filter(_NO_NAME.fullmatch, lines):  # if it is not meant to count, all below it are shifted
        found = f"the line '{line[:60]}'" if line else "a blank line"
        raise UserError(f"{path} has {found}: give it only a class's name on each line")
    numbered = [re.fullmatch(rf"{row}\s*[\s:,]\s*(\D.*)", line) for row, line in enumerate(lines)]
    labels = [match[1] for match in numbered if match] if all(numbered) else lines
    return {str(row): label for row, label in enumerate(labels)}


def outside_folders(path: str) -> list[str]:
    """Folders of labelled images that the file names beyond its own, such as `../holdout/images`."""
    config = read_config(path)
    root = yolo_root(path)
    if not Store(root).is_local:
        return []
    folders = []
    for entry in (entry for entries in config.splits.values() for entry in entries):
        written = posixpath.join(config.base, entry)
        if written.startswith("../") and Store(root).exists(re.sub(r"^(\.\./)+", "", written)):
            continue  # Roboflow writes ../train/images for the export's own folder
        place = posixpath.normpath(posixpath.join(root, written))
        if Store(place).is_file():
            place = posixpath.dirname(place)
        pair = list(dict.fromkeys([place, labels_twin(place)]))
        has_labels = any(name.endswith((".txt", "labels")) for each in pair for name in Store(each).names())
        if has_labels and not f"{place}/".startswith(f"{root}/") and Store(place).exists():
            folders += pair
    return folders


def _yaml_config(path: str) -> Config:
    values = parse_yaml(read_text(path), path, as_text=True)
    names = values.get("names") if isinstance(values, dict) else None
    labels = dict(enumerate(names)) if isinstance(names, list) else names
    if not isinstance(labels, dict) or not all(isinstance(label, str) for label in labels.values()):
        raise UserError(f"{path} has no list of class `names`")
    if values.get("nc", "") not in ("", str(len(labels))):
        raise UserError(f"{path} has `nc: {values['nc']}`, but {len(labels)} names")
    shape = values.get("kpt_shape")
    base = values.get("path", "")
    if not isinstance(base, str) or not all(str(side).isdigit() for side in shape or ()):
        raise UserError(f"{path}: `path` must be one path, and `kpt_shape` two numbers")
    keypoint_numbers = None if shape is None else math.prod(map(int, shape)) if shape else 0
    classes = {str(key): label for key, label in labels.items()}
    return Config(classes, _splits(values, path), base.replace("\\", "/"), keypoint_numbers)


def _splits(values: dict[str, Any], path: str) -> dict[str, list[str]]:
    splits = {}
    for key, value in values.items():
        if standard_split(key) in SPLITS and value and value not in ("null", "~", "None"):
            entries = value if isinstance(value, list) else [value]
            if not all(isinstance(entry, str) and "\0" not in entry for entry in entries):
                raise UserError(f"{path}: `{key}` must be a path, or a list of paths")
            splits[key] = [entry.replace("\\", "/") for entry in entries]
    return splits
