"""Objects' masks, from COCO's polygons or run-length encoding."""

from typing import Any

import numpy as np
from hotcoco import mask as coco_masks
from PIL import Image

from ovd_manifests.errors import UserError
from ovd_manifests.records import ImageRecord, ObjectRecord
from ovd_trainer.data.shard_set import ShardSet
from ovd_trainer.data.views import View

Rle = dict[str, Any]
MASK_SIDE = 56  # of the square that a training mask fills its box with: twice the mask head's output
SEARCHED_IMAGES = 1000  # shards with no mask in their first so many count as having none


def has_mask(item: ObjectRecord, record: ImageRecord) -> bool:
    """A run-length mask of another size than its image is of no use."""
    if isinstance(item.segmentation, dict):
        return (
            item.segmentation.get("size") == [record.height, record.width] and "counts" in item.segmentation
        )
    return bool(item.segmentation)


def fully_masked(record: ImageRecord) -> bool:
    return all(has_mask(item, record) for item in record.objects)


def holds_masks(shards: ShardSet) -> bool:
    records = (sample.record for sample in shards.read(0, SEARCHED_IMAGES))
    return any(has_mask(item, record) and not item.crowd for record in records for item in record.objects)


def object_rle(item: ObjectRecord, record: ImageRecord) -> Rle:
    assert item.segmentation
    if isinstance(item.segmentation, dict):
        return item.segmentation
    return coco_masks.merge(
        [coco_masks.fr_poly(each, record.height, record.width) for each in item.segmentation]
    )


def mask_in_box(item: ObjectRecord, record: ImageRecord, view: View) -> np.ndarray | None:
    """uint8 [side, side], from 0 to 255: the mask within the part of its box that is in view."""
    if not has_mask(item, record):
        return None
    x, y, width, height = item.bbox
    left, top, right, bottom = view.region
    box = max(x, left), max(y, top), min(x + width, right), min(y + height, bottom)
    try:
        pixels = coco_masks.decode(object_rle(item, record))
    except ValueError as error:
        raise UserError(f"the mask of object {item.id} in image {record.id} is damaged: {error}") from None
    turned = Image.fromarray(255 * pixels.T)  # stored by columns, so its transpose needs no copy
    resized = turned.resize(
        (MASK_SIDE, MASK_SIDE), Image.Resampling.BILINEAR, (box[1], box[0], box[3], box[2])
    )
    return np.asarray(resized).T[:, :: -1 if view.flip else 1]
