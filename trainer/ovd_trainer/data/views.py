"""Augmentation as geometry: a view is planned from an image's size alone, then rendered in one resize."""

import random
from typing import NamedTuple

import numpy as np
from PIL import Image

from ovd_manifests.errors import UserError
from ovd_manifests.images import ImageError, decode_image
from ovd_manifests.records import ImageRecord
from ovd_trainer.recipe import AugmentSettings

# Deformable DETR crops 384 to 600 pixels each way from an image with one of these short sides.
CROP_SHORT_SIDES, CROP_SIDES = (400, 500, 600), (384, 600)


class View(NamedTuple):
    region: tuple[float, float, float, float]  # left, top, right and bottom in the source image
    size: tuple[int, int]  # the width and height that the region is resized to
    flip: bool = False

    def render(self, image: Image.Image) -> np.ndarray:
        """uint8 [height, width, 3]."""
        image = image.resize(self.size, Image.Resampling.BILINEAR, self.region)
        return np.asarray(image.transpose(Image.Transpose.FLIP_LEFT_RIGHT) if self.flip else image)

    def move_points(self, points: np.ndarray) -> np.ndarray:
        """Where source points [..., (x, y)] fall in the view."""
        left, top, right, bottom = self.region
        moved = (points - (left, top)) * self.size / (right - left, bottom - top)
        return moved * (-1, 1) + (self.size[0], 0) if self.flip else moved

    def move_boxes(self, boxes: np.ndarray) -> np.ndarray:
        """Source boxes [n, (x, y, width, height)] as float32 corners in the view, clipped to it."""
        corners = self.move_points(np.stack([boxes[:, :2], boxes[:, :2] + boxes[:, 2:]], axis=1))
        return np.sort(corners.clip(0, self.size), axis=1).reshape(-1, 4).astype(np.float32)


def plain_view(width: int, height: int, short_side: int, max_side: int) -> View:
    return View((0, 0, width, height), _fit(width, height, short_side, max_side))


def random_view(width: int, height: int, settings: AugmentSettings, rng: random.Random) -> View:
    seen_width, seen_height = float(width), float(height)
    if settings.jitter:
        scale = max(rng.uniform(*settings.jitter) * settings.max_side, 1) / max(width, height)
        seen_width, seen_height = (min(side, settings.max_side / scale) for side in (width, height))
        size = max(1, round(seen_width * scale)), max(1, round(seen_height * scale))
    else:
        if rng.random() < settings.crop:
            scale = rng.choice(CROP_SHORT_SIDES) / min(width, height)
            seen_width, seen_height = (
                min(side, rng.uniform(CROP_SIDES[0], min(side * scale, CROP_SIDES[1])) / scale)
                for side in (width, height)
            )
        size = _fit(seen_width, seen_height, rng.choice(settings.short_sides), settings.max_side)
    left, top = rng.uniform(0, width - seen_width), rng.uniform(0, height - seen_height)
    region = left, top, min(left + seen_width, width), min(top + seen_height, height)
    return View(region, size, rng.random() < settings.flip)


def decode(image: bytes, record: ImageRecord) -> Image.Image:
    """A shard's image. The pipeline has decoded it before, so a failure means damage."""
    try:
        return decode_image(image, record.orientation)
    except ImageError as error:
        raise UserError(f"image {record.id} ({record.file_name}) is damaged in its shard: {error}") from None


def _fit(width: float, height: float, short_side: int, max_side: int) -> tuple[int, int]:
    scale = min(short_side / min(width, height), max_side / max(width, height))
    return max(1, round(width * scale)), max(1, round(height * scale))
