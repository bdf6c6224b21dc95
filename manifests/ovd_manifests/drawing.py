"""Labelled boxes drawn on a picture."""

import zlib
from collections.abc import Sequence

from PIL import Image, ImageDraw, ImageFont

from ovd_manifests.records import Box


def draw_boxes(
    image: Image.Image, boxes: Sequence[Box], names: Sequence[str], scores: Sequence[float] | None = None
) -> Image.Image:
    """A copy of the image with each box outlined and labelled, in one colour for each name."""
    picture = image.copy()
    draw = ImageDraw.Draw(picture)
    line = max(2, round(max(picture.size) / 320))
    font = ImageFont.load_default(size=6 * line)
    for index, ((x, y, width, height), name) in enumerate(zip(boxes, names, strict=True)):
        colour = f"hsl({zlib.crc32(name.encode()) % 360}, 90%, 65%)"
        label = " ".join(name.split()) + ("" if scores is None else f" {scores[index]:.2f}")
        draw.rectangle((x, y, x + max(width, 0), y + max(height, 0)), outline=colour, width=line)
        if label:
            _, _, text_width, text_height = draw.textbbox((0, 0), label, font=font)
            left, top = max(0, min(x, picture.width - text_width - 2 * line)), max(0, y - text_height - line)
            draw.rectangle((left, top, left + text_width + 2 * line, top + text_height + line), fill=colour)
            draw.text((left + line, top), label, fill="black", font=font)
    return picture
