"""Telling from its files what kind of export a path is, and where its images are."""

import posixpath
import re
from typing import NamedTuple

from ovd_manifests.errors import UserError
from ovd_manifests.images import is_image_name
from ovd_manifests.store import Store
from ovd_manifests.walking import walk
from ovd_pipeline.datasets.archives import is_archive, unpacked_export
from ovd_pipeline.datasets.formats.split_lists import stem_of
from ovd_pipeline.datasets.formats.telling import PER_IMAGE, Format, format_of, formats_among
from ovd_pipeline.datasets.formats.yolo_config import is_class_list, is_yolo_yaml, outside_folders, yolo_root
from ovd_pipeline.datasets.splits import choose_split, coco_split, listing, split_in

_ONE_FILE: tuple[Format, ...] = ("coco", "cvat", "label_studio")  # a file holds a whole split, or more
_COCO_OTHER_TASKS = ("captions_", "person_keypoints_", "image_info_", "panoptic_", "stuff_")
_KNOWN = "COCO, Label Studio or LabelMe JSON, PASCAL VOC or CVAT XML, YOLO labels, or Visual Genome"


class Export(NamedTuple):
    format: Format
    annotations: str
    images: list[str]


def detect_export(path: str, kind: Format | None, split: str | None) -> Export:
    """`kind` is the format if the user gave it."""
    store = Store(path)
    if store.fs.isdir(store.root):
        return _in_folder(store.location, kind, split)
    if is_archive(path):
        return _in_folder(unpacked_export(path), kind, split)
    return _of_file(store.location, kind, split)


def _of_file(path: str, kind: Format | None, split: str | None) -> Export:
    folder, name = posixpath.split(path)
    if kind == "webdataset" or name.endswith(".tar"):
        raise UserError(f"{path} is a tar file: unpack it, or if it is img2dataset's, give its folder")
    if name.lower().endswith((".rar", ".7z")):
        raise UserError(f"{path} is a kind of archive that ovdkit cannot open: unpack it first")
    if kind == "coco_captions" or (not kind and name.startswith("captions_")):
        return Export("coco_captions", path, _image_folders(path))
    if kind == "yolo" or name.lower().endswith((".yaml", ".yml", ".data")) or is_class_list(name):
        return Export("yolo", path, [yolo_root(path), *outside_folders(path)])
    is_beside_image_data = name == "objects.json" and Store(folder).exists("image_data.json")
    if kind == "visual_genome" or (not kind and is_beside_image_data):
        return Export("visual_genome", path, [f"{folder}/VG_100K", f"{folder}/VG_100K_2", folder])
    kind = kind or format_of(Store(folder), name)
    if kind in PER_IMAGE:
        raise UserError(f"{path} describes one image: give the folder that holds all of them")
    if not kind and not name.lower().endswith(".json"):
        raise UserError(f"{path} is in no format that ovdkit knows: expected {_KNOWN}")
    if split and kind != "cvat":  # whose one file may hold several
        choose_split([coco_split(path)], split, path)
    return Export(kind or "coco", path, _image_folders(path))


def _in_folder(root: str, kind: Format | None, split: str | None) -> Export:
    store = Store(root)
    entries = [entry for entry in store.entries() if not entry.name.startswith((".", "__MACOSX"))]
    top = [entry.name for entry in entries if not entry.is_folder]
    folders = [entry.name for entry in entries if entry.is_folder]
    is_download = any(re.fullmatch(r".*\d{4}\.tar", name) for name in top) and not folders
    if kind == "webdataset" or (not kind and is_download):
        return Export("webdataset", root, [root])
    if kind in (None, "visual_genome") and {"objects.json", "image_data.json"} <= set(top):
        return _of_file(f"{root}/objects.json", "visual_genome", split)
    if any(entry.name == "data.yaml" and not entry.size for entry in entries):
        raise UserError(f"{root}/data.yaml is empty: export or copy it again")
    if kind in (None, "yolo") and (config := _yolo_config(root, top)):
        return _of_file(f"{root}/{config}", "yolo", split)

    sizes = {name: entry.size for name, entry in walk(store)}
    if (inner := _only_folder(root, sizes, folders)) is not None:
        return _in_folder(inner, kind, split)
    found = formats_among(
        store, [n for n in sizes if not posixpath.basename(n).startswith(_COCO_OTHER_TASKS)]
    )
    empty = [name for name, size in sizes.items() if not size and name.endswith(".json") and coco_split(name)]
    depths = {each: min(name.count("/") for name in names) for each, names in found.items()}
    choices = [each for each in (*_ONE_FILE, *PER_IMAGE) if each in found and kind in (None, each)]
    if best := min(choices, key=lambda each: max(1, depths[each]), default=None):
        if best in PER_IMAGE:
            if kind is None:
                _refuse_mixed_formats(root, best, found, list(sizes))
            return _per_image(root, best, list(sizes))
        return _one_file(root, best, found[best] + empty, split)
    if kind in (None, "yolo") and (yolo := _yolo_without_config(root, list(sizes), split)):
        return yolo
    raise UserError(_why_nothing(root, sizes))


def _yolo_config(root: str, top: list[str]) -> str | None:
    configs = [name for name in top if name.endswith((".yaml", ".yml")) and is_yolo_yaml(f"{root}/{name}")]
    configs = configs or [name for name in top if name.endswith(".data")]
    if len(configs) > 1 and "data.yaml" not in configs:
        raise UserError(f"{root} has several YOLO files ({listing(configs)}): give the path of one")
    return "data.yaml" if "data.yaml" in configs else next(iter(configs), None)


def _only_folder(root: str, sizes: dict[str, int], folders: list[str]) -> str | None:
    """As an archive unpacks, or VOCdevkit/VOC2012: one folder with no more than a read-me beside it."""
    beside = [name for name in sizes if "/" not in name and not re.match(r"(?i)readme|licen[cs]e", name)]
    if len(folders) != 1 or beside or folders[0].lower() in ("labels", "annotations"):
        return None
    return f"{root}/{folders[0]}"


def _one_file(root: str, kind: Format, names: list[str], split: str | None) -> Export:
    depth = max(1, min(name.count("/") for name in names))
    nearest = [name for name in names if name.count("/") <= depth]
    by_split = {coco_split(name): name for name in nearest}
    if len(by_split) < len(nearest):
        raise UserError(f"{root} has several annotation files ({listing(nearest, 6)}): give the path of one")
    is_all_in_one = kind == "cvat" and len(nearest) == 1
    name = nearest[0] if is_all_in_one else by_split[choose_split(by_split, split, root)]
    found = _of_file(f"{root}/{name}", kind, split if is_all_in_one else None)
    return found._replace(images=list(dict.fromkeys([*found.images, root])))


def _refuse_mixed_formats(root: str, kind: Format, found: dict[Format, list[str]], names: list[str]) -> None:
    """labelImg saves each image in whichever format is chosen at the time."""
    unlabelled = set(map(stem_of, filter(is_image_name, names))) - set(map(stem_of, found[kind]))
    others = [name for each in PER_IMAGE for name in found.get(each, ())]
    for name in (*others, *(name for name in names if name.endswith(".txt"))):
        if stem_of(name) in unlabelled and Store(root).read(name).strip():
            raise UserError(
                f"{root} mixes formats: {found[kind][0]} is '{kind}', and another image has only {name}. "
                "Save them alike, or read one kind with --set format=NAME"
            )


def _per_image(root: str, kind: Format, names: list[str]) -> Export:
    parent, own_name = posixpath.split(root)
    if own_name.lower() == "annotations" and Store(parent).exists("JPEGImages"):
        return _in_folder(parent, kind, None)
    inner = sorted({name.partition("/ImageSets/")[0] for name in names if "/ImageSets/" in name})
    if len(inner) > 1:
        raise UserError(f"{root} holds several datasets ({listing(inner)}): give the path of one")
    if inner and not any(name.startswith("ImageSets/") for name in names):
        root = f"{root}/{inner[0]}"
    return Export(kind, root, [f"{root}/JPEGImages", f"{root}/images", root])


def _yolo_without_config(root: str, names: list[str], split: str | None) -> Export | None:
    """With its data.yaml further down, or with only a list of classes, or with only label files."""
    configs = [name for name in names if name.endswith((".yaml", ".yml")) and is_yolo_yaml(f"{root}/{name}")]
    configs = configs or [name for name in names if name.endswith(".data")]
    if len(configs) > 1 and all(split_in(posixpath.dirname(name)) for name in configs):
        by_split = {split_in(posixpath.dirname(name)): name for name in configs}
        return _of_file(f"{root}/{by_split[choose_split(by_split, split, root)]}", "yolo", split)
    if len(configs) > 1:
        raise UserError(f"{root} has several YOLO files ({listing(configs)}): give the path of one")
    if configs:
        found = _of_file(f"{root}/{configs[0]}", "yolo", split)
        return found._replace(images=[*found.images, root])
    has_labels = any(name.endswith(".txt") and not re.match(r"(?i)readme|licen[cs]e", name) for name in names)
    return Export("yolo", root, [root]) if has_labels or any(map(is_class_list, names)) else None


def _why_nothing(root: str, sizes: dict[str, int]) -> str:
    tables = [name for name in sizes if name.lower().endswith((".json", ".xml", ".csv", ".yaml", ".yml"))]
    if empty := [name for name in tables if not sizes[name]]:
        return f"{root}/{empty[0]} is empty: export or copy it again"
    if archives := list(filter(is_archive, sizes)):
        return f"{root} holds only archives ({listing(archives)}): give the path of one"
    seen = f" Not understood: {listing(tables)}." if tables else ""
    return f"{root} holds no annotations that ovdkit knows: expected {_KNOWN}.{seen}"


def _image_folders(path: str) -> list[str]:
    folder = posixpath.dirname(path)
    split = coco_split(path)
    root = posixpath.dirname(folder) if posixpath.basename(folder).lower() == "annotations" else folder
    by_split = [f"{root}/{split}", f"{root}/images/{split}"] if split else []
    return [*by_split, root, f"{root}/images"]
