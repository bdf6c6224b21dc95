"""Telling from its files what kind of export a path is, which split to read, and where its images are."""

import posixpath
import re
from typing import Literal, NamedTuple

from ovd_manifests.errors import UserError
from ovd_manifests.store import Store
from ovd_pipeline.datasets.splits import choose_split, coco_split, standard_split

Format = Literal["coco", "visual_genome", "voc", "yolo", "coco_captions", "webdataset"]
YOLO_CLASS_LISTS = ("classes.txt", "obj.names")


class Export(NamedTuple):
    format: Format
    annotations: str
    images: list[str]


def is_yolo_config(path: str) -> bool:
    """A YOLO data.yaml lists splits; a manifest names its annotations or extends another."""
    text = Store(path).read("").decode("utf-8-sig", errors="replace")
    keys = {key.lower() for key in re.findall(r"^(\w+)\s*:", text, re.M)}
    return bool(keys & {"train", "val", "valid", "validation", "test", "nc"}) and not keys & {
        "annotations",
        "extends",
    }


def yolo_root(path: str) -> str:
    """labelImg keeps its class list among the labels."""
    folder = posixpath.dirname(path)
    return posixpath.dirname(folder) if path.endswith("/labels/classes.txt") else folder


def detect_export(path: str, kind: Format | None, split: str | None) -> Export:
    store = Store(path)
    path = store.location
    if store.fs.isdir(store.root):
        return _detect_in_folder(path, kind, split)
    folder, name = posixpath.split(path)
    if kind == "webdataset" or name.endswith(".tar"):
        raise UserError(f"{path} is a file: give the folder that holds img2dataset's .tar files")
    if kind == "coco_captions" or (not kind and name.startswith("captions_")):
        return Export("coco_captions", path, _coco_image_folders(path))
    if kind == "yolo" or name.lower().endswith((".yaml", ".yml")) or name in YOLO_CLASS_LISTS:
        return Export("yolo", path, [yolo_root(path)])
    if kind == "visual_genome" or (
        not kind and name == "objects.json" and Store(folder).exists("image_data.json")
    ):
        return Export("visual_genome", path, [f"{folder}/VG_100K", f"{folder}/VG_100K_2", folder])
    if split:
        choose_split([coco_split(path)], split, path)
    return Export("coco", path, _coco_image_folders(path))


def _detect_in_folder(root: str, kind: Format | None, split: str | None) -> Export:
    store = Store(root)
    entries = [entry for entry in store.entries() if not entry.name.startswith((".", "__MACOSX"))]
    top = [entry.name for entry in entries if not entry.is_folder]
    folders = [entry.name for entry in entries if entry.is_folder]
    is_download = any(re.fullmatch(r".*\d{4}\.tar", name) for name in top) and not folders
    if kind == "webdataset" or (not kind and is_download):
        return Export("webdataset", root, [root])
    below = [name for folder in folders for name in store.sizes(folder) if "/." not in name]

    if kind in (None, "visual_genome") and {"objects.json", "image_data.json"} <= set(top):
        return detect_export(f"{root}/objects.json", "visual_genome", split)
    if kind in (None, "yolo"):
        configs = [n for n in top if n.endswith((".yaml", ".yml")) and is_yolo_config(f"{root}/{n}")]
        if len(configs) > 1 and "data.yaml" not in configs:
            raise UserError(f"{root} has several YOLO files ({', '.join(configs)}): give the path of one")
        if configs:
            return Export("yolo", f"{root}/{'data.yaml' if 'data.yaml' in configs else configs[0]}", [root])
    if kind in (None, "coco"):
        files = [name for name in top + below if name.endswith(".json") and _holds_boxes(store, name)]
        by_split = {coco_split(name): name for name in files}
        if len(by_split) < len(files):
            raise UserError(f"{root} has several COCO files ({', '.join(files[:6])}): give the path of one")
        if files:
            return detect_export(f"{root}/{by_split[choose_split(by_split, split, root)]}", "coco", None)
    if kind in (None, "voc"):
        holders = {posixpath.dirname(name) for name in top + below if name.lower().endswith(".xml")}
        if holders & {"", "Annotations", "annotations"} and not any(
            standard_split(h) == "train" for h in holders
        ):
            return Export("voc", root, [f"{root}/JPEGImages", f"{root}/images", root])
        if holders:
            folder = f"{root}/{choose_split(holders, split, root)}"
            return Export("voc", folder, [folder])
    lists = [name for name in (*YOLO_CLASS_LISTS, "labels/classes.txt") if name in top + below]
    if kind in (None, "yolo") and (name := next(iter(lists), "")):
        return Export("yolo", f"{root}/{name}", [root])
    if len(folders) == 1:  # as an archive unpacks, or VOCdevkit/VOC2012
        return _detect_in_folder(f"{root}/{folders[0]}", kind, split)
    if {standard_split(folder) for folder in folders} & {"train", "val", "test"}:
        return _detect_in_folder(f"{root}/{choose_split(folders, split, root)}", kind, None)
    raise UserError(
        f"{root} holds no annotations that ovdkit knows: expected a COCO JSON file, PASCAL VOC XML files, "
        "a YOLO data.yaml or Visual Genome's objects.json"
    )


def _holds_boxes(store: Store, name: str) -> bool:
    """By name where COCO's own files lie side by side; otherwise by the keys near either end of the file."""
    if posixpath.basename(name).startswith(("captions_", "person_keypoints_", "image_info_")):
        return False
    with store.open(name) as file:
        start = file.read(1 << 16)
        file.seek(max(0, file.seek(0, 2) - (1 << 16)))
        ends = (start + file.read()).replace(b"\0", b"")  # UTF-16 is then ASCII too
    return any(key in ends for key in (b'"bbox"', b'"images"', b'"annotations"', b'"supercategory"'))


def _coco_image_folders(path: str) -> list[str]:
    folder, split = posixpath.dirname(path), coco_split(path)
    root = posixpath.dirname(folder) if posixpath.basename(folder).lower() == "annotations" else folder
    by_split = [f"{root}/{split}", f"{root}/images/{split}"] if split else []
    return [*by_split, root, f"{root}/images"]
