"""PASCAL VOC: an XML file for each image, in any folders."""

import math
import posixpath
import re
from collections.abc import Iterator
from xml.etree.ElementTree import Element

from ovd_manifests.errors import UserError
from ovd_manifests.records import Box, ImageRecord, ObjectRecord
from ovd_manifests.store import Store
from ovd_manifests.walking import walk
from ovd_pipeline.datasets.formats.per_image import choose_files, name_images
from ovd_pipeline.datasets.formats.telling import files_of_format
from ovd_pipeline.datasets.geometry import enclose_points, enclose_tilted
from ovd_pipeline.datasets.image_files import ImageFinder
from ovd_pipeline.datasets.source import NO_BOX, Source, collect_classes, parse_number, read_xml

_CORNERS = ("xmin", "ymin", "xmax", "ymax")
_CVAT_ROTATION = "attributes/attribute[name='rotation']/value"
_ANGLES = ("angle", "rotation", "theta")
_RUN_TOGETHER = {"diningtable": "dining table", "pottedplant": "potted plant", "tvmonitor": "tv monitor"}


def read_voc(root: str, split: str | None, finder: ImageFinder) -> Source:
    store = Store(root)
    names = [name for name, _ in walk(store)]
    chosen = choose_files(store, files_of_format(store, names, "voc"), names, split)
    images = []
    applies_exif = False
    for image_id, name in chosen.files.items():
        element = read_xml(store.address(name))
        images.append(_read_image(element, store.show(name), image_id))
        applies_exif |= _text(element, "owner/name") == "Label Studio"
    find_file = name_images(images, chosen, store, finder)
    classes = collect_classes(images)
    for record in classes:
        record.name = _RUN_TOGETHER.get(record.name, record.name)
    return Source(
        iter(images),
        classes,
        split=chosen.name,
        split_from=chosen.defined_by,
        applies_exif=applies_exif,
        find_file=find_file,
    )


def _read_image(root: Element, path: str, image_id: str) -> ImageRecord:
    if root.tag != "annotation":
        raise UserError(f"{path} is not PASCAL VOC XML: it begins with <{root.tag}>")
    elements = list(root.iter("object"))
    if set(root.iter("bndbox")) - {box for element in elements for box in element.iter("bndbox")}:
        raise UserError(f"{path} has a <bndbox> outside any <object>, so its class is unknown")
    objects: list[ObjectRecord] = []
    for number, element in enumerate(elements, 1):
        if len({name.text for name in element.findall("name")}) > 1:
            raise UserError(f"{path}, object {number} has several <name>s: give each its own <object>")
        if _text(element, "deleted") == "1":  # the web version of LabelMe keeps them
            continue
        is_difficult = _text(element, "difficult").lower() in ("1", "true")
        for box in list(_boxes(element, f"{path}, object {number}")) or [NO_BOX]:
            object_id = f"{image_id}-{len(objects) + 1}"
            objects.append(ObjectRecord(object_id, [_text(element, "name")], [], box, difficult=is_difficult))
    sides = [
        parse_number(_text(root, f"size/{side}") or "0", f"{path}, size") for side in ("width", "height")
    ]
    width, height = (round(side) if math.isfinite(side) else 0 for side in sides)
    file_name = posixpath.join(posixpath.dirname(image_id), _text(root, "filename"))
    return ImageRecord(image_id, file_name, width, height, objects)


def _boxes(item: Element, where: str) -> Iterator[Box]:
    """Each of its own boxes, and not its body parts'. Other shapes count only where it has no plain box."""
    degrees = parse_number(_text(item, _CVAT_ROTATION) or "0", where)
    for holder in (item, *item.findall("bndbox")):
        for tag in _ANGLES:
            if parse_number(_text(holder, tag) or "0", where):
                raise UserError(f"{where} has <{tag}>, in an unknown unit: export upright boxes or polygons")
    if plain := [box for box in item.findall("bndbox") if any(_text(box, tag) for tag in _CORNERS)]:
        yield from (enclose_tilted(_plain_box(box, where), degrees) for box in plain)
        return
    for shape in item:
        if shape.tag == "robndbox":  # roLabelImg: a centre, a size and radians
            x, y, width, height, angle = _numbers(shape, ("cx", "cy", "w", "h", "angle"), where)
            yield enclose_tilted((x - width / 2, y - height / 2, width, height), math.degrees(angle))
        elif shape.tag in ("polygon", "bndbox") and (points := _points(shape, where)):
            yield enclose_points(points)
        elif shape.tag not in ("object", "part", "attributes", "actions", "point") and any(
            map(_is_number, shape)
        ):
            raise UserError(f"{where} has a <{shape.tag}> that is not understood: export plain boxes")


def _plain_box(element: Element, where: str) -> Box:
    """Corners count pixels from 1, both belong to the box, and either may come first."""
    left, top, right, bottom = _numbers(element, _CORNERS, where)
    if 0 < max(left, top, right, bottom) < 1:
        raise UserError(f"{where} has a box in fractions of its image; VOC's are in pixels")
    left, right = sorted((left, right))
    top, bottom = sorted((top, bottom))
    return left - 1, top - 1, right - left + 1, bottom - top + 1


def _points(element: Element, where: str) -> list[tuple[float, float]]:
    """From `<x1><y1><x2>...`, or from `<pt><x><y></pt>...`."""
    xs, ys = (
        [parse_number(each.text, where) for each in element.iter() if re.fullmatch(rf"{axis}\d*", each.tag)]
        for axis in "xy"
    )
    is_whole = len(xs) == len(ys) > 1
    return list(zip(xs, ys, strict=True)) if is_whole else []


def _numbers(element: Element, tags: tuple[str, ...], where: str) -> list[float]:
    return [parse_number(_text(element, tag), f"{where}, <{tag}> of <{element.tag}>") for tag in tags]


def _is_number(element: Element) -> bool:
    return any(character.isdigit() for character in "".join(element.itertext()))


def _text(element: Element, path: str) -> str:
    return (element.findtext(path) or "").strip()
