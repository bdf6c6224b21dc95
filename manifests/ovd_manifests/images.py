"""The one way from stored bytes to pixels, so that the pipeline and the trainer see the same picture."""

import io
import struct
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import BinaryIO, NamedTuple

import numpy as np
from PIL import ExifTags, Image

from ovd_manifests.deep_images import as_eight_bits, is_deep

MAX_PIXELS = 150_000_000
FORMATS = ("JPEG", "PNG", "WEBP", "BMP", "TIFF", "GIF", "AVIF", "JPEG2000", "PPM")
IMAGE_ENDINGS = (
    *(".jpg", ".jpeg", ".jpe", ".jfif", ".mpo", ".png", ".webp", ".bmp", ".tif", ".tiff", ".gif"),
    *(".avif", ".jp2", ".j2k", ".ppm", ".pgm"),
    *(".heic", ".heif", ".jxl", ".dcm", ".dng", ".exr"),  # not decoded, but listed so that they are counted
)
QUARTER_TURNS = (5, 6, 7, 8)  # the EXIF orientations that swap width and height
_TRANSPOSES = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
warnings.filterwarnings("ignore", category=Image.DecompressionBombWarning)  # MAX_PIXELS is the limit


class ImageError(ValueError):
    """Bytes that give no picture. The message is a reason fit for skipped.parquet."""


class Header(NamedTuple):
    size: tuple[int, int]  # before any orientation is applied
    orientation: int  # from its EXIF block; 1 leaves the pixels as they are


def is_image_name(name: str) -> bool:
    return name.lower().endswith(IMAGE_ENDINGS)


def read_header(file: BinaryIO) -> Header:
    """An image's size and orientation, for which little of its file is read."""
    with _as_image_error():
        image = _open(file)
        if image.format == "TIFF":  # Pillow turns these itself
            return Header(image.size, 1)
        return Header(image.size, _orientation(image))


def storable(data: bytes) -> bytes:
    """What a shard holds for an image: its own bytes, or an 8-bit PNG if it has more bits than that."""
    with _as_image_error():
        if not is_deep(_open(io.BytesIO(data))):
            return data
        buffer = io.BytesIO()
        as_eight_bits(data).save(buffer, "PNG", compress_level=1)
        return buffer.getvalue()


def decode_image(data: bytes, orientation: int) -> Image.Image:
    """The RGB pixels of a stored image, given its record's orientation."""
    with _as_image_error():
        image = _open(io.BytesIO(data))
        image.load()
    if image.mode.startswith("I"):  # only the shards of ovdkit 0.2 hold 16-bit grey
        return _orient(Image.fromarray((np.asarray(image) >> 8).astype(np.uint8)), orientation)
    return _orient(image, orientation)


def decode_upright(data: bytes) -> tuple[Image.Image, int]:
    """The RGB pixels of a new image as a viewer shows them, and the orientation that was applied."""
    orientation = read_header(io.BytesIO(data)).orientation
    return decode_image(storable(data), orientation), orientation


def upright(image: Image.Image) -> Image.Image:
    """The RGB pixels of an image that is already open, as a viewer shows them."""
    with _as_image_error():
        image.load()  # first, since loading turns a TIFF and removes its orientation
    orientation = _orientation(image)
    return _orient(as_eight_bits(image) if is_deep(image) else image, orientation)


@contextmanager
def _as_image_error() -> Iterator[None]:
    try:
        yield
    except ImageError:
        raise
    except Image.DecompressionBombError:
        raise ImageError("image too large") from None
    except (OSError, ValueError, SyntaxError, EOFError, RuntimeError) as error:
        is_cut = "truncated" in str(error).lower()
        raise ImageError("truncated image" if is_cut else "unreadable image") from None


def _open(file: BinaryIO) -> Image.Image:
    start = file.read(12)
    if not start:
        raise ImageError("empty image")
    if start[4:] in (b"ftypheic", b"ftypheix"):
        raise ImageError("HEIC image, to be converted to JPEG")
    image = Image.open(file, formats=FORMATS)
    if image.width * image.height > MAX_PIXELS:
        raise Image.DecompressionBombError
    return image


def _orientation(image: Image.Image) -> int:
    try:
        # The base class's method, since a PNG's would decode all its pixels to look for a block behind them.
        orientation = Image.Image.getexif(image).get(ExifTags.Base.Orientation, 1)
    except (SyntaxError, ValueError, OSError, struct.error):  # viewers ignore a damaged EXIF block too
        return 1
    return orientation if orientation in _TRANSPOSES else 1


def _orient(image: Image.Image, orientation: int) -> Image.Image:
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    if image.mode != "RGB":
        image = image.convert("RGB")
    return image.transpose(_TRANSPOSES[orientation]) if orientation in _TRANSPOSES else image
