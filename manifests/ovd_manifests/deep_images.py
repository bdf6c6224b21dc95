"""Bringing to eight bits the deeper pictures that microscopes, X-ray and thermal cameras save."""

import io
import re
from typing import Any

import numpy as np
from PIL import Image

_FULL_SCALES = (1 << 8, 1 << 10, 1 << 12, 1 << 14, 1 << 16)  # sensors put fewer bits into 16-bit files
_NARROW = 1 / 16  # values within this share of their scale would look flat
_DEEP_COLOUR = re.compile(r"RGBA?;16[BLN]")  # Pillow's names for a file's layout


def is_deep(image: Image.Image) -> bool:
    return image.mode[0] in "IF" or _is_deep_colour(image)


def as_eight_bits(source: bytes | Image.Image) -> Image.Image:
    """Scaled by the fewest bits that hold its values, or from its darkest to its brightest if none suit."""
    if isinstance(source, Image.Image):
        return Image.fromarray(_levels(np.asarray(source)))
    image = Image.open(io.BytesIO(source))
    if not _is_deep_colour(image):
        return as_eight_bits(image)
    high = np.asarray(image).astype(np.uint16) << 8
    values = high | _low_bytes(source)
    colour = _levels(values[..., :3])
    opacity = (high[..., 3:] >> 8).astype(np.uint8)
    return Image.fromarray(np.concatenate([colour, opacity], axis=2))


def _levels(values: np.ndarray) -> np.ndarray:
    finite = values[np.isfinite(values)]
    low, high = (float(finite.min()), float(finite.max())) if finite.size else (0.0, 0.0)
    if values.dtype.kind == "f" and high <= 1:
        scale = 1.0
    else:
        scale = next((each for each in _FULL_SCALES if high < each), _FULL_SCALES[-1])
    is_off_scale = low < 0 or high > scale or high - low < scale * _NARROW
    start, span = (low, high - low) if is_off_scale and high > low else (0.0, scale)
    levels = (np.nan_to_num(values.astype(np.float32), nan=start) - start).clip(0, span) * (256 / span)
    return levels.clip(0, 255).astype(np.uint8)


def _layout(tile: Any) -> str:
    """The first of a decoder's arguments, or its only one."""
    return str(tile.args[0] if isinstance(tile.args, tuple) and tile.args else tile.args)


def _is_deep_colour(image: Image.Image) -> bool:
    return any(_DEEP_COLOUR.fullmatch(_layout(tile)) for tile in getattr(image, "tile", ())[:1])


def _low_bytes(data: bytes) -> np.ndarray:
    """Pillow keeps the high byte of each 16-bit colour. Told the other byte order, it keeps the low one."""
    image = Image.open(io.BytesIO(data))
    for number, tile in enumerate(image.tile):
        layout = _layout(tile)
        opposite = layout[:-1] + ("L" if layout.endswith("B") else "B")
        arguments = (opposite, *tile.args[1:]) if isinstance(tile.args, tuple) else opposite
        image.tile[number] = tile._replace(args=arguments)
    return np.asarray(image)
