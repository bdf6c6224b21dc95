"""Telling a file's format from the words near its ends."""

import posixpath
import re
from typing import Literal

from ovd_manifests.errors import UserError
from ovd_manifests.store import Store

Format = Literal[
    "coco", "visual_genome", "voc", "yolo", "cvat", "label_studio", "labelme", "coco_captions", "webdataset"
]
PER_IMAGE: dict[Format, str] = {"voc": ".xml", "labelme": ".json"}  # and their files' extensions
_PEEK = 1 << 16  # bytes at each end
_TRIED_IN_A_FOLDER = 20
_SIGNS: list[tuple[str, Format, bytes]] = [  # the first that fits counts
    (".xml", "cvat", rb"<annotations[\s>]"),
    (".xml", "voc", rb"<annotation[\s>]"),
    (".json", "labelme", rb'"imagePath"|"shapes"\s*:\s*\['),
    (".json", "label_studio", rb'(?s)\A[^[{]*\[.*"(result|predictions|original_width|annotation_id)"\s*:'),
    (".json", "coco", rb'(?s)\A[^[{]*\{.*("(images|annotations)"\s*:\s*\[|"bbox"|"supercategory")'),
]


def format_of(store: Store, name: str) -> Format | None:
    signs = [(kind, sign) for extension, kind, sign in _SIGNS if name.lower().endswith(extension)]
    if not signs:
        return None
    with store.open(name) as file:
        start = file.read(_PEEK)
        file.seek(max(len(start), file.seek(0, 2) - _PEEK))
        ends = (start + file.read()).replace(b"\0", b"")  # UTF-16 is then ASCII too
    return next((kind for kind, sign in signs if re.search(sign, ends)), None)


def formats_among(store: Store, names: list[str]) -> dict[Format, list[str]]:
    """The annotation files by format. A folder of per-image files is told from its first few."""
    groups: dict[tuple[str, str], list[str]] = {}
    for name in names:
        if name.lower().endswith((".xml", ".json")):
            groups.setdefault((posixpath.dirname(name), name[-4:].lower()), []).append(name)
    found: dict[Format, list[str]] = {}
    for group in groups.values():
        told = {name: format_of(store, name) for name in group[:_TRIED_IN_A_FOLDER]}
        per_image = next((kind for kind in told.values() if kind in PER_IMAGE), None)
        for name in group:
            if kind := told.get(name) or per_image:  # a broken file among them is reported when it is read
                found.setdefault(kind, []).append(name)
    return found


def files_of_format(store: Store, names: list[str], kind: Format) -> list[str]:
    """A per-image format's files: those in `Annotations`, or if there is no such folder, all of them."""
    usual = [name for name in names if name.lower().startswith("annotations/")]
    for candidates in (usual, names):
        if files := formats_among(store, candidates).get(kind):
            return files
    raise UserError(f"{store.show()} holds no {PER_IMAGE[kind]} files in the format '{kind}'")
