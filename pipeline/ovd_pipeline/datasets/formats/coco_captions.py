"""COCO Captions: whole-image captions in COCO-style JSON."""

import msgspec

from ovd_manifests.records import ImageRecord
from ovd_manifests.skipped import Skip
from ovd_pipeline.datasets.formats.coco import CocoImage, coco_id
from ovd_pipeline.datasets.source import Id, Source, id_text, read_json


class _Caption(msgspec.Struct, gc=False):
    image_id: Id
    caption: str | None
    id: Id | None = None


class _File(msgspec.Struct):
    images: list[CocoImage]
    annotations: list[_Caption]


def read_coco_captions(path: str) -> Source:
    file = read_json(path, _File)
    by_image: dict[str, list[str]] = {id_text(image.id): [] for image in file.images}
    orphans = []
    for number, item in enumerate(file.annotations, 1):
        image_id = id_text(item.image_id)
        text = " ".join((item.caption or "").split())
        if text and image_id in by_image:
            by_image[image_id].append(text)
        else:
            reason = "caption of an unknown image" if text else "blank caption"
            orphans.append(Skip(image_id, id_text(number if item.id is None else item.id), reason))
    images = (
        ImageRecord(
            id_text(image.id),
            image.file_name or "",
            round(image.width or 0),
            round(image.height or 0),
            objects=[],
            coco_id=coco_id(image),
            captions=by_image[id_text(image.id)],
        )
        for image in file.images
    )
    return Source(images, [], tuple(orphans))
