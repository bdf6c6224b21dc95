"""Boxes against their image: enclosing shapes, clipping, cropping and overlap."""

import math
from collections.abc import Sequence

import numpy as np
from PIL import Image

from ovd_manifests.records import Box

Point = tuple[float, float]


def clip_box(box: Box, width: int, height: int) -> Box:
    """The part inside the image; the box itself, digit for digit, when all of it is."""
    x, y, box_width, box_height = box
    left, top = max(x, 0), max(y, 0)
    right, bottom = min(x + box_width, width), min(y + box_height, height)
    if max(left - x, top - y, x + box_width - right, y + box_height - bottom) < 1e-6:
        return box
    return float(left), float(top), float(right - left), float(bottom - top)


def scale_box(box: Box, across: float, down: float) -> Box:
    x, y, width, height = box
    return x * across, y * down, width * across, height * down


def with_positive_sides(box: Box) -> Box:
    """A box that was dragged up or to the left is stored with a negative height or width."""
    x, y, width, height = box
    return x + min(width, 0), y + min(height, 0), abs(width), abs(height)


def enclose_points(points: Sequence[Point]) -> Box:
    xs, ys = zip(*points, strict=True)
    return min(xs), min(ys), max(xs) - min(xs), max(ys) - min(ys)


def enclose_ellipse(centre: Point, radii: Point, degrees: float) -> Box:
    cos, sin = math.cos(math.radians(degrees)), math.sin(math.radians(degrees))
    across, down = math.hypot(radii[0] * cos, radii[1] * sin), math.hypot(radii[0] * sin, radii[1] * cos)
    return centre[0] - across, centre[1] - down, 2 * across, 2 * down


def enclose_tilted(box: Box, degrees: float) -> Box:
    """The upright box around one that is turned about its centre, as CVAT stores tilted boxes."""
    x, y, width, height = with_positive_sides(box)
    if not degrees or not math.isfinite(degrees) or min(width, height) <= 0:
        return box
    cos, sin = abs(math.cos(math.radians(degrees))), abs(math.sin(math.radians(degrees)))
    across, down = round(width * cos + height * sin, 4), round(width * sin + height * cos, 4)
    return x + (width - across) / 2, y + (height - down) / 2, across, down


def crop_window(box: Box, size: tuple[int, int], margin: float) -> tuple[int, int, int, int]:
    """The corners of the box grown on each side by `margin` times its width or height, within the image."""
    x, y, width, height = box
    grown = x - margin * width, y - margin * height, width * (1 + 2 * margin), height * (1 + 2 * margin)
    x, y, width, height = (round(value, 6) for value in clip_box(grown, *size))
    left, top = min(math.floor(x), size[0] - 1), min(math.floor(y), size[1] - 1)
    return left, top, max(left + 1, math.ceil(x + width)), max(top + 1, math.ceil(y + height))


def crop_with_margin(image: Image.Image, box: Box, margin: float) -> Image.Image:
    return image.crop(crop_window(box, image.size, margin))


def overlapping_pairs(boxes: list[Box], threshold: float) -> list[tuple[int, int]]:
    """Each (later, earlier) pair of boxes whose intersection over union reaches the threshold."""
    left, top, width, height = np.array(boxes).T
    right = left + width
    bottom = top + height
    area = width * height
    pairs = []
    for start in range(0, len(boxes), 256):  # in blocks, to bound memory
        rows = np.s_[start : start + 256, None]
        across = np.minimum(right[rows], right) - np.maximum(left[rows], left)
        down = np.minimum(bottom[rows], bottom) - np.maximum(top[rows], top)
        later, earlier = np.nonzero(
            np.maximum(across, 0) * down * (1 + threshold) >= threshold * (area[rows] + area)
        )
        pairs += [(a, b) for a, b in zip((later + start).tolist(), earlier.tolist(), strict=True) if a > b]
    return pairs
