"""Augmentation as geometry: a view is planned from an image's size alone, then rendered in one resize."""

import math
import random
from typing import NamedTuple

import numpy as np
import torch
from PIL import Image
from torch.nn import functional as F

from ovd_manifests.errors import UserError
from ovd_manifests.images import ImageError, decode_image
from ovd_manifests.records import Box, ImageRecord
from ovd_trainer.recipe import AugmentSettings

# Deformable DETR crops 384 to 600 pixels each way from an image with one of these short sides.
CROP_SHORT_SIDES = (400, 500, 600)
CROP_SIDES = (384, 600)
CLOSE_UP_SIDES = (1.1, 3.0)  # times the object's longer side
LEAST_CLOSE_UP = 0.3  # of the image's shorter side
SLIVER = 0.2  # a close-up that shows less of an object does not train on it


class View(NamedTuple):
    region: tuple[int, int, int, int]  # left, top, right and bottom in the source image
    size: tuple[int, int]  # the width and height that the region is resized to
    flip: bool = False
    least_share: float = 0.0  # of an object's area, for it to count as in view

    def render(self, image: Image.Image) -> np.ndarray:
        """uint8 [height, width, 3]."""
        image = image.crop(self.region)
        pixels = np.array(image.transpose(Image.Transpose.FLIP_LEFT_RIGHT) if self.flip else image)
        # The same filter as Pillow's, but vectorised.
        planes = torch.from_numpy(pixels)[None].permute(0, 3, 1, 2)
        resized = F.interpolate(planes, self.size[::-1], mode="bilinear", antialias=True)
        return resized[0].permute(1, 2, 0).numpy()

    def move_points(self, points: np.ndarray) -> np.ndarray:
        """Where source points [..., (x, y)] fall in the view."""
        left, top, right, bottom = self.region
        moved = (points - (left, top)) * self.size / (right - left, bottom - top)
        return moved * (-1, 1) + (self.size[0], 0) if self.flip else moved

    def move_boxes(self, boxes: np.ndarray) -> np.ndarray:
        """Source boxes [n, (x, y, width, height)] as float32 corners in the view, clipped to it."""
        corners = self.move_points(np.stack([boxes[:, :2], boxes[:, :2] + boxes[:, 2:]], axis=1))
        return np.sort(corners.clip(0, self.size), axis=1).reshape(-1, 4).astype(np.float32)

    def shows(self, boxes: np.ndarray) -> np.ndarray:
        """Whether each source box is in view."""
        moved = self.move_boxes(boxes)
        left, top, right, bottom = self.region
        seen = (moved[:, 2:] - moved[:, :2]) / self.size * (right - left, bottom - top)
        return seen.prod(axis=1) > self.least_share * boxes[:, 2:].prod(axis=1)


def plain_view(width: int, height: int, short_side: int, max_side: int) -> View:
    return View((0, 0, width, height), _fit(width, height, short_side, max_side))


def random_view(width: int, height: int, settings: AugmentSettings, rng: random.Random) -> View:
    seen = [width, height]
    if settings.jitter:
        scale = rng.uniform(*settings.jitter) * settings.max_side / max(seen)
        seen = [
            side if side * scale <= settings.max_side else math.ceil(settings.max_side / scale)
            for side in seen
        ]
        across, down = (min(max(1, round(side * scale)), settings.max_side) for side in seen)
    else:
        if rng.random() < settings.crop:
            scale = rng.choice(CROP_SHORT_SIDES) / min(seen)
            sides = [rng.uniform(CROP_SIDES[0], min(side * scale, CROP_SIDES[1])) for side in seen]
            seen = [round(side / scale) for side in sides]
        across, down = _fit(seen[0], seen[1], rng.choice(settings.short_sides), settings.max_side)
    left = rng.randint(0, width - seen[0])
    top = rng.randint(0, height - seen[1])
    return View((left, top, left + seen[0], top + seen[1]), (across, down), rng.random() < settings.flip)


def close_up(width: int, height: int, box: Box, settings: AugmentSettings, rng: random.Random) -> View:
    """A view that holds the whole box, anywhere within it, and is square if the image allows."""
    side = max(max(box[2:]) * rng.uniform(*CLOSE_UP_SIDES), LEAST_CLOSE_UP * min(width, height))
    spans = []
    for start, length, whole in ((box[0], box[2], width), (box[1], box[3], height)):
        seen = min(side, whole)
        first = min(max(0, rng.uniform(start + length - seen, start)), whole - seen)
        spans.append((math.floor(first), min(whole, math.ceil(first + seen))))
    (left, right), (top, bottom) = spans
    size = _fit(right - left, bottom - top, rng.choice(settings.short_sides), settings.max_side)
    return View((left, top, right, bottom), size, rng.random() < settings.flip, SLIVER)


def decode(image: bytes, record: ImageRecord) -> Image.Image:
    """A shard's image. The pipeline has decoded it before, so a failure means damage."""
    try:
        return decode_image(image, record.orientation)
    except ImageError as error:
        raise UserError(f"image {record.id} ({record.file_name}) is damaged in its shard: {error}") from None


def _fit(width: int, height: int, short_side: int, max_side: int) -> tuple[int, int]:
    scale = min(short_side / min(width, height), max_side / max(width, height))
    return max(1, round(width * scale)), max(1, round(height * scale))
