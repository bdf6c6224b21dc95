"""Visual Genome's objects.json and image_data.json, versions 1.0, 1.2 and 1.4."""

import posixpath
from collections.abc import Iterator

import msgspec

from ovd_manifests.errors import UserError
from ovd_manifests.records import ImageRecord, ObjectRecord
from ovd_pipeline.datasets.source import Id, Source, id_text, read_json


class _Keyed(msgspec.Struct, gc=False, kw_only=True):
    image_id: Id | None = None
    id: Id | None = None  # version 1.0

    def key(self) -> str:
        value = self.id if self.image_id is None else self.image_id
        return "" if value is None else id_text(value)


class _ImageData(_Keyed):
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


class _Objects(_Keyed):
    objects: list[_Object]


def read_visual_genome(path: str, needs_coco_ids: bool) -> Source:
    data_path = posixpath.join(posixpath.dirname(path), "image_data.json")
    image_data = {data.key(): data for data in read_json(data_path, list[_ImageData])}
    records = read_json(path, list[msgspec.Raw])  # parsed an image at a time, to keep memory low
    decoder = msgspec.json.Decoder(_Objects, strict=False)

    def images() -> Iterator[ImageRecord]:
        for number, raw in enumerate(records, 1):
            try:
                record = decoder.decode(raw)
            except (msgspec.ValidationError, UnicodeError) as error:
                raise UserError(f"{path}, record {number}: {error}") from None
            data = image_data.get(record.key())
            if data is None:
                raise UserError(f"{path}, record {number}: image '{record.key()}' is not in {data_path}")
            if needs_coco_ids and data.coco_id is msgspec.UNSET:
                raise UserError(
                    f"{data_path} has no coco_id for image {data.key()}, so LVIS's validation images cannot be "
                    "removed: use the image_data.json of version 1.2 or later"
                )
            objects = [
                ObjectRecord(
                    str(item.id if item.object_id is None else item.object_id),
                    [*item.names, item.name] if item.name else item.names,
                    [],
                    (item.x, item.y, item.w, item.h),
                )
                for item in record.objects
            ]
            file_name = posixpath.basename(data.url) or f"{data.key()}.jpg"
            coco_id = id_text(data.coco_id) if isinstance(data.coco_id, Id) else None
            yield ImageRecord(data.key(), file_name, data.width, data.height, objects, coco_id=coco_id)

    return Source(images(), None)
