"""The one way from stored bytes to pixels, so that the pipeline and the trainer see the same picture."""

import io
import struct
import warnings

import numpy as np
from PIL import ExifTags, Image

MAX_PIXELS = 150_000_000
FORMATS = ("JPEG", "PNG", "WEBP", "BMP", "TIFF", "GIF")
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


def decode_image(data: bytes, orientation: int) -> Image.Image:
    """The RGB pixels of a stored image, given its record's orientation."""
    return _orient(_load(data), orientation)


def decode_upright(data: bytes, declared_size: tuple[int, int] | None = None) -> tuple[Image.Image, int]:
    """The RGB pixels of a new image, and the orientation that was applied.

    The EXIF orientation is applied, as viewers do, unless it is a quarter turn and the annotations declare
    the unturned size: their boxes were then drawn on the pixels as stored.
    """
    image = _load(data)
    try:
        orientation = image.getexif().get(ExifTags.Base.Orientation, 1)
    except (SyntaxError, ValueError, OSError, struct.error):  # viewers ignore a damaged EXIF block too
        orientation = 1
    drawn_unturned = orientation in (5, 6, 7, 8) and declared_size == image.size != image.size[::-1]
    if orientation not in _TRANSPOSES or drawn_unturned:
        orientation = 1
    return _orient(image, orientation), orientation


def _load(data: bytes) -> Image.Image:
    if not data:
        raise ImageError("empty image")
    try:
        image = Image.open(io.BytesIO(data), formats=FORMATS)
        if image.width * image.height > MAX_PIXELS:
            raise Image.DecompressionBombError
        image.load()
    except Image.DecompressionBombError:
        raise ImageError("image too large") from None
    except (OSError, ValueError, SyntaxError, EOFError) as error:
        raise ImageError(
            "truncated image" if "truncated" in str(error).lower() else "unreadable image"
        ) from None
    return image


def _orient(image: Image.Image, orientation: int) -> Image.Image:
    if image.mode.startswith("I"):  # 16-bit grey, which convert() would clip to white
        image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    if image.mode != "RGB":
        image = image.convert("RGB")
    return image.transpose(_TRANSPOSES[orientation]) if orientation in _TRANSPOSES else image
