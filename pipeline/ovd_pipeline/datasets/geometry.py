"""Boxes against their image: clipping, cropping and overlap."""

import math

import numpy as np
from PIL import Image

from ovd_manifests.records import Box


def clip_box(box: Box, width: int, height: int) -> Box:
    """The part inside the image; the box itself, digit for digit, when all of it is."""
    x, y, box_width, box_height = box
    left, top = max(x, 0), max(y, 0)
    right, bottom = min(x + box_width, width), min(y + box_height, height)
    if max(left - x, top - y, x + box_width - right, y + box_height - bottom) < 1e-6:
        return box
    return float(left), float(top), float(right - left), float(bottom - top)


def enclose_tilted(box: Box, degrees: float) -> Box:
    """The upright box around one that is turned about its centre, as CVAT stores tilted boxes."""
    x, y, width, height = box
    if not degrees or min(width, height) <= 0:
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
    right, bottom, area = left + width, top + height, width * height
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
