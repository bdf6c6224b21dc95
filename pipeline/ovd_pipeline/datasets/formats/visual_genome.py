"""Visual Genome's objects.json and image_data.json, versions 1.0, 1.2 and 1.4."""

import posixpath
from collections.abc import Container, Iterator
from typing import TypeVar

import msgspec

from ovd_manifests.errors import UserError
from ovd_manifests.records import ImageRecord, ObjectRecord
from ovd_pipeline.datasets.source import Id, Source, id_text, read_json


class Keyed(msgspec.Struct, gc=False, kw_only=True):
    image_id: Id | None = None
    id: Id | None = None  # version 1.0

    def key(self) -> str:
        value = self.id if self.image_id is None else self.image_id
        return "" if value is None else id_text(value)


class _ImageData(Keyed):
    width: int = 0
    height: int = 0
    url: str = ""
    coco_id: Id | msgspec.UnsetType | None = msgspec.UNSET


class _Object(msgspec.Struct, gc=False):
    x: float
    y: float
    w: float
    h: float
    object_id: int | str | None = None
    id: int | str = ""  # version 1.0
    names: list[str] = []
    name: str = ""


class _Objects(Keyed):
    objects: list[_Object]


R = TypeVar("R", bound=Keyed)


def read_image_data(folder: str, needs_coco_ids: bool) -> dict[str, ImageRecord]:
    """Each image's record, without objects, by its id."""
    path = posixpath.join(folder, "image_data.json")
    images = {}
    for data in read_json(path, list[_ImageData]):
        key = data.key()
        if needs_coco_ids and data.coco_id is msgspec.UNSET:
            raise UserError(
                f"{path} has no coco_id for image {key}, so validation images cannot be removed: "
                "use the image_data.json of version 1.2 or later"
            )
        coco_id = id_text(data.coco_id) if isinstance(data.coco_id, Id) else None
        file_name = posixpath.basename(data.url) or f"{key}.jpg"
        images[key] = ImageRecord(key, file_name, data.width, data.height, [], coco_id=coco_id)
    return images


def decode_record(raw: msgspec.Raw, schema: type[R], images: Container[str], where: str) -> R:
    """The big files are parsed an image at a time, to keep memory low."""
    try:
        record = msgspec.json.decode(raw, type=schema, strict=False)
    except (msgspec.ValidationError, UnicodeError) as error:
        raise UserError(f"{where}: {error}") from None
    if record.key() not in images:
        raise UserError(f"{where}: image '{record.key()}' is not in image_data.json")
    return record


def read_visual_genome(path: str, needs_coco_ids: bool) -> Source:
    known = read_image_data(posixpath.dirname(path), needs_coco_ids)
    records = read_json(path, list[msgspec.Raw])

    def images() -> Iterator[ImageRecord]:
        for number, raw in enumerate(records, 1):
            record = decode_record(raw, _Objects, known, f"{path}, record {number}")
            objects = [
                ObjectRecord(
                    str(item.id if item.object_id is None else item.object_id),
                    [*item.names, item.name] if item.name else item.names,
                    [],
                    (item.x, item.y, item.w, item.h),
                )
                for item in record.objects
            ]
            yield msgspec.structs.replace(known[record.key()], objects=objects)

    return Source(images(), None)
