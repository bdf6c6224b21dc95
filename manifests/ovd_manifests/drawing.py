"""Labelled boxes drawn on a picture, with each tag where it hides least."""

import zlib
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from functools import lru_cache
from textwrap import shorten

import numpy as np
from PIL import Image, ImageColor, ImageDraw, ImageFont

from ovd_manifests.records import Box

# Each is as unlike those before it as a strong colour can be, by CIEDE2000.
PALETTE = (
    *("#ff2e2e", "#00e0ff", "#ffe000", "#2e46ff", "#00e046", "#ff46ff", "#ff8c00", "#005d2e"),
    *("#744600", "#a2005d", "#d1d1ff", "#8b8b46", "#00a28b", "#008bd1", "#ffa2b9", "#8b74a2"),
    *("#a20000", "#d1e8b9", "#a2745d", "#005d74", "#ffd1a2", "#00ffd1", "#ff0074", "#008b00"),
    *("#8b8bff", "#5d5d00", "#a22eb9", "#5d4674", "#d1ff5d", "#d1a217", "#a2b900", "#00a2b9"),
)
MOST_HIDDEN = 0.25  # of any object, by all the tags together
MOST_TAGS = 60  # among more boxes than this, colours and the legend say which is which
LONGEST_NAME = 40  # characters
LEGEND_ROWS = 12
WIDE_FONTS = ("DejaVuSans.ttf", "Arial Unicode.ttf", "arial.ttf")  # Pillow's own has only ASCII


def draw_boxes(
    image: Image.Image,
    boxes: Sequence[Box],
    names: Sequence[str],
    scores: Sequence[float] | None = None,
    all_names: Sequence[str] = (),
) -> Image.Image:
    """A copy of the image with each box outlined in its name's colour. Earlier boxes are tagged first.

    A tag that would hide an object is left out, and a legend then names the colours. Given `all_names`, a
    name's colour comes from its place there, so that it stays the same from picture to picture.
    """
    picture = image.copy()
    draw = ImageDraw.Draw(picture)
    colours = choose_colours(names, all_names)
    corners = np.array(boxes, float).reshape(-1, 4)
    corners[:, 2:] = corners[:, :2] + corners[:, 2:].clip(min=0)
    line = max(2, round(max(picture.size) / 400))
    for box, name in reversed(list(zip(corners.tolist(), names, strict=True))):
        draw.rectangle(box, outline=colours[name], width=line)

    size = max(11, round(max(picture.size) / 64))
    room = _Room(corners, picture.size)
    untagged = False
    for index, name in enumerate(names):
        if name.strip():
            tag = _tag(_short(name), colours[name], size)
            if scores is not None:
                tag = _joined([tag, _tag(f"{scores[index]:.2f}", colours[name], size)])
            place = room.take(tag.size, _beside(corners[index], tag.size)) if index < MOST_TAGS else None
            if place:
                picture.paste(tag, place)
            untagged = untagged or not place
    if untagged:
        legend = _legend(names, colours, size)
        picture.paste(legend, room.emptiest_edge(legend.size))
    return picture


def choose_colours(names: Sequence[str], all_names: Sequence[str] = ()) -> dict[str, str]:
    """A different colour for each name, for as long as the palette lasts."""
    wanted = set(names)
    numbers = {name: zlib.crc32(name.encode(errors="replace")) for name in wanted}
    numbers |= {name: number for number, name in enumerate(all_names) if name in wanted}
    colours: dict[str, str] = {}
    for name in sorted(wanted, key=numbers.__getitem__):
        first = numbers[name] % len(PALETTE)
        free = (each for each in PALETTE[first:] + PALETTE[:first] if each not in colours.values())
        colours[name] = next(free, PALETTE[first])
    return colours


class _Room:
    """Keeps count of where the tags lie, and of how much of each object they hide."""

    def __init__(self, objects: np.ndarray, picture_size: tuple[int, int]) -> None:
        self.objects = objects
        self.picture_size = picture_size
        self.areas = (objects[:, 2:] - objects[:, :2]).prod(axis=1).clip(min=1)
        self.hidden = np.zeros(len(objects))
        self.tags = np.zeros((0, 4))

    def take(self, size: tuple[int, int], places: np.ndarray) -> tuple[int, int] | None:
        """The first of these places that hides least, if any is free of tags and hides little enough."""
        spots = self._within_picture(places, size)
        hides = _common_areas(spots, self.objects) / self.areas
        is_free = ~_common_areas(spots, self.tags).any(axis=1)
        is_free &= (self.hidden + hides <= MOST_HIDDEN).all(axis=1)
        if not is_free.any():
            return None
        best = np.where(is_free, hides.sum(axis=1).round(1), np.inf).argmin()
        self.hidden += hides[best]
        self.tags = np.vstack([self.tags, spots[best]])
        return int(spots[best, 0]), int(spots[best, 1])

    def emptiest_edge(self, size: tuple[int, int]) -> tuple[int, int]:
        steps = (0, 1, 0.5, 0.25, 0.75)
        shares = np.array([(x, y) for x in steps for y in steps if {x, y} & {0, 1}])
        spots = self._within_picture(shares * np.subtract(self.picture_size, size), size)
        hides = (_common_areas(spots, self.objects) / self.areas).sum(axis=1)
        best = (hides + 0.2 * (_common_areas(spots, self.tags) > 0).sum(axis=1)).argmin()
        return int(spots[best, 0]), int(spots[best, 1])

    def _within_picture(self, places: np.ndarray, size: tuple[int, int]) -> np.ndarray:
        places = np.minimum(places.round(), np.subtract(self.picture_size, size)).clip(min=0)
        return np.hstack([places, places + size])


def _beside(box: np.ndarray, size: tuple[int, int]) -> np.ndarray:
    """Top left corners for a tag that touches the box, the usual one first."""
    left, top, right, bottom = box
    width, height = size
    rows = (top - height, top, bottom, bottom - height)
    over_or_under = [(x, y) for y in rows for x in (left, right - width)]
    return np.array([*over_or_under, (right, top), (left - width, top)])


def _common_areas(some: np.ndarray, others: np.ndarray) -> np.ndarray:
    sides = np.minimum(some[:, None, 2:], others[:, 2:]) - np.maximum(some[:, None, :2], others[:, :2])
    return sides.clip(min=0).prod(axis=-1)


def _short(name: str) -> str:
    short = shorten(name, LONGEST_NAME, placeholder="...")
    return short if short != "..." else " ".join(name.split())[:LONGEST_NAME]


@lru_cache(maxsize=512)
def _tag(text: str, colour: str, size: int) -> Image.Image:
    font = _font(size, text.isascii())
    margin = max(1, size // 6)
    tag = Image.new("RGB", (round(font.getlength(text)) + 2 * margin, size + 2 * margin), colour)
    is_light = np.dot(ImageColor.getrgb(colour), (0.3, 0.59, 0.11)) > 130
    ImageDraw.Draw(tag).text((margin, tag.height / 2), text, "black" if is_light else "white", font, "lm")
    return tag


def _font(size: int, is_ascii: bool) -> ImageFont.FreeTypeFont | ImageFont.ImageFont:
    for name in () if is_ascii else WIDE_FONTS:
        with suppress(OSError):
            return ImageFont.truetype(name, size)
    return ImageFont.load_default(size)


def _joined(tags: list[Image.Image]) -> Image.Image:
    return Image.fromarray(np.hstack([np.asarray(tag) for tag in tags]))


def _legend(names: Sequence[str], colours: dict[str, str], size: int) -> Image.Image:
    counts = Counter(name for name in names if name.strip()).most_common(LEGEND_ROWS)
    rows = [_tag(f"{count} x {_short(name)}", colours[name], size) for name, count in counts]
    width = max(row.width for row in rows)
    # Repeating each row's last column fills it out in its own colour.
    filled = [np.pad(np.asarray(row), ((0, 0), (0, width - row.width), (0, 0)), mode="edge") for row in rows]
    return Image.fromarray(np.pad(np.vstack(filled), ((2, 2), (2, 2), (0, 0))))
