"""LabelMe, and the tools that copy its format: a JSON file of shapes for each image."""

import base64
import binascii
import math
from typing import Annotated

import msgspec

from ovd_manifests.errors import UserError
from ovd_manifests.images import ImageError
from ovd_manifests.records import ImageRecord, ObjectRecord
from ovd_manifests.skipped import Skip
from ovd_manifests.store import Store
from ovd_manifests.walking import walk
from ovd_pipeline.datasets.formats.per_image import choose_files, name_images
from ovd_pipeline.datasets.formats.telling import files_of_format
from ovd_pipeline.datasets.geometry import Point, enclose_points
from ovd_pipeline.datasets.image_files import MISSING, ImageFile, ImageFinder
from ovd_pipeline.datasets.source import NOT_A_REGION, Id, Source, collect_classes, read_json

_BY_CORNERS = ("rectangle", "polygon", "mask", "rotation", "oriented_rectangle", "quadrilateral")
_NO_REGION = ("point", "points", "line", "linestrip")


class _Shape(msgspec.Struct):
    label: str | int
    points: Annotated[list[Point], msgspec.Meta(min_length=1)]
    shape_type: str | None = None  # early versions had only polygons
    group_id: Id | None = None
    difficult: bool | None = False


class _File(msgspec.Struct, rename="camel"):
    shapes: list[_Shape]
    image_path: str | None = None
    image_width: int | None = None
    image_height: int | None = None
    image_data: str | None = None  # the image's file, in base64


def read_labelme(root: str, split: str | None, finder: ImageFinder) -> Source:
    store = Store(root)
    names = [name for name, _ in walk(store)]
    chosen = choose_files(store, files_of_format(store, names, "labelme"), names, split)
    images: list[ImageRecord] = []
    left_out: list[Skip] = []
    holders: dict[str, str] = {}  # the files that hold their image, by its id
    for image_id, name in chosen.files.items():
        file = read_json(store.address(name), _File)
        objects = _objects(file.shapes, image_id, store.show(name), left_out)
        size = file.image_width or 0, file.image_height or 0
        images.append(ImageRecord(image_id, file.image_path or "", *size, objects))
        if file.image_data:
            holders[image_id] = name
    find_named = name_images(images, chosen, store, finder)

    def find_file(image: ImageRecord) -> ImageFile | str:
        file = find_named(image)
        is_inside = file == MISSING and image.id in holders
        return finder.find_in(finder.index_of(store), holders[image.id]) if is_inside else file

    return Source(
        iter(images),
        collect_classes(images),
        tuple(left_out),
        split=chosen.name,
        split_from=chosen.defined_by,
        find_file=find_file,
    )


def embedded_image(path: str) -> bytes:
    try:
        return base64.b64decode(read_json(path, _File).image_data or "")
    except binascii.Error:
        raise ImageError("unreadable image") from None


def _objects(shapes: list[_Shape], image_id: str, path: str, left_out: list[Skip]) -> list[ObjectRecord]:
    """Polygons with one label and group are the visible parts of one object."""
    parts: dict[object, list[Point]] = {}
    objects: dict[object, ObjectRecord] = {}
    for number, shape in enumerate(shapes, 1):
        object_id = f"{image_id}-{number}"
        label = str(shape.label)
        kind = shape.shape_type or "polygon"
        if kind in _NO_REGION:
            left_out.append(Skip(image_id, object_id, NOT_A_REGION, label))
            continue
        key = (label, shape.group_id) if kind == "polygon" and shape.group_id is not None else number
        parts.setdefault(key, []).extend(_outline(shape, kind, f"{path}, shape {number}"))
        box = enclose_points(parts[key])
        objects.setdefault(key, ObjectRecord(object_id, [label], [], box, difficult=bool(shape.difficult)))
        objects[key].bbox = box
    return list(objects.values())


def _outline(shape: _Shape, kind: str, where: str) -> list[Point]:
    if kind == "circle" and len(shape.points) == 2:  # its centre, and a point on it
        (x, y) = shape.points[0]
        radius = math.dist(*shape.points)
        return [(x - radius, y - radius), (x + radius, y + radius)]
    if kind not in _BY_CORNERS:
        raise UserError(f"{where} has the shape_type '{kind}', which is not understood")
    return shape.points
