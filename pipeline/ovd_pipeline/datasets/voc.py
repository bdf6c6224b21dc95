"""PASCAL VOC: an XML file for each image, in `Annotations` or beside the images."""

import posixpath
from xml.etree import ElementTree

from ovd_manifests.classes import ClassRecord
from ovd_manifests.errors import UserError
from ovd_manifests.records import Box, ImageRecord, ObjectRecord
from ovd_manifests.store import Store
from ovd_pipeline.datasets.geometry import enclose_tilted
from ovd_pipeline.datasets.source import NO_BOX, Source, read_text
from ovd_pipeline.datasets.splits import choose_split, standard_split

_ROTATION = "attributes/attribute[name='rotation']/value"
_RUN_TOGETHER = {"diningtable": "dining table", "pottedplant": "potted plant", "tvmonitor": "tv monitor"}


def read_voc(root: str, split: str | None) -> Source:
    store = Store(root)
    files: dict[str, str] = {}
    for folder in ("Annotations", "annotations", ""):
        files = files or _xml_files(store, folder)
    stems = _listed_stems(store, split)
    if absent := next((stem for stem in stems or () if stem not in files), None):
        raise UserError(f"{store.show('ImageSets/Main')} lists '{absent}', which has no XML file")
    images = [_read_image(store, stem, files[stem]) for stem in (files if stems is None else stems)]

    labels = sorted({item.names[0] for image in images for item in image.objects})
    rows = {label: row for row, label in enumerate(labels)}
    for image in images:
        for item in image.objects:
            item.classes = [rows[item.names[0]]]
    classes = [
        ClassRecord(str(row + 1), _RUN_TOGETHER.get(label, label), label) for label, row in rows.items()
    ]
    return Source(iter(images), classes)


def _xml_files(store: Store, folder: str) -> dict[str, str]:
    """By their path below the folder, without the ending."""
    files: dict[str, str] = {}
    for entry in store.entries(folder):
        name = posixpath.join(folder, entry.name)
        if entry.is_folder and folder and not entry.is_link:
            files |= {f"{entry.name}/{stem}": path for stem, path in _xml_files(store, name).items()}
        elif entry.name.lower().endswith(".xml") and not entry.name.startswith("."):
            files[entry.name[:-4]] = name
    return files


def _listed_stems(store: Store, split: str | None) -> list[str] | None:
    """The images of the split, or None if there are no lists."""
    lists = {posixpath.basename(n)[:-4]: n for n in store.sizes("ImageSets/Main") if n.endswith(".txt")}
    splits = [name for name in lists if name == split or name.partition("_")[2] not in lists]  # not cat_train
    if not splits:
        own_name = posixpath.basename(store.root)
        choose_split(
            [own_name if standard_split(own_name) in ("train", "val", "test") else ""], split, store.url
        )
        return None
    lines = read_text(store.show(lists[choose_split(splits, split, store.url)])).splitlines()
    return list(dict.fromkeys(line.strip() for line in lines if line.strip()))


def _read_image(store: Store, stem: str, name: str) -> ImageRecord:
    try:
        root = ElementTree.fromstring(store.read(name))
        width, height = (round(float(_text(root, f"size/{side}") or 0)) for side in ("width", "height"))
        objects = [
            ObjectRecord(
                f"{stem}-{number}",
                [_text(element, "name")],
                [],
                enclose_tilted(_box(element.find("bndbox")), float(_text(element, _ROTATION) or 0)),
                difficult=_text(element, "difficult").lower() in ("1", "true"),
            )
            for number, element in enumerate(root.findall("object"), 1)  # direct children: not body parts
        ]
    except (ElementTree.ParseError, ValueError, OverflowError) as error:
        raise UserError(f"{store.show(name)} is not valid PASCAL VOC XML: {error}") from None
    if root.tag != "annotation":
        raise UserError(f"{store.show(name)} is not PASCAL VOC XML: it begins with <{root.tag}>")
    # The XML file's own name is what ties it to its image: <filename> often outlives a renaming.
    return ImageRecord(
        stem, stem + (posixpath.splitext(_text(root, "filename"))[1] or ".jpg"), width, height, objects
    )


def _text(element: ElementTree.Element, path: str) -> str:
    return (element.findtext(path) or "").strip()


def _box(element: ElementTree.Element | None) -> Box:
    """Corners count pixels from 1, and both belong to the box."""
    if element is None:
        return NO_BOX
    left, top, right, bottom = (float(_text(element, key)) for key in ("xmin", "ymin", "xmax", "ymax"))
    return left - 1, top - 1, right - left + 1, bottom - top + 1
