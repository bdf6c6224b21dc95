"""COCO's masks, as polygons or run lengths: the box around one, and one for a resized image."""

from typing import Any

import numpy as np
from hotcoco import mask as coco_masks
from PIL import Image

from ovd_manifests.images import MAX_PIXELS
from ovd_manifests.records import Box
from ovd_pipeline.datasets.geometry import enclose_points

Mask = list[list[float]] | dict[str, Any]


def enclose_mask(mask: Mask) -> Box:
    """Raises ValueError for damaged run lengths."""
    if isinstance(mask, list):
        return enclose_points([point for each in mask for point in zip(each[::2], each[1::2], strict=False)])
    x, y, width, height = coco_masks.to_bbox(mask).tolist()
    return x, y, width, height


def resize_mask(mask: Mask, old: tuple[int, int], new: tuple[int, int]) -> Mask:
    """Run lengths that are not of the old size, or are damaged, stay as they are."""
    if isinstance(mask, list):
        scales = new[0] / old[0], new[1] / old[1]
        return [[round(value * scales[at % 2], 3) for at, value in enumerate(each)] for each in mask]
    if tuple(mask["size"][::-1]) != old or old[0] * old[1] > MAX_PIXELS:
        return mask
    try:
        pixels = Image.fromarray(coco_masks.decode(mask)).resize(new, Image.Resampling.NEAREST)
    except ValueError:
        return mask
    counts = coco_masks.rle_to_string(coco_masks.encode(np.asfortranarray(pixels)))
    return {"size": list(new[::-1]), "counts": counts}
