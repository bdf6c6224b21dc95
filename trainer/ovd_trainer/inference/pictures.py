"""Whatever a caller has, as an upright RGB picture."""

import io
import os
import shutil
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from tempfile import TemporaryFile
from typing import Any, BinaryIO

import numpy as np
from PIL import Image
from torch import Tensor

from ovd_manifests.deep_images import is_deep
from ovd_manifests.errors import UserError
from ovd_manifests.images import ImageError, decode_upright, upright
from ovd_manifests.store import Store
from ovd_trainer.inference.bulk.sources import list_sources
from ovd_trainer.inference.video import DAMAGE, animation_frames, is_video_name, video_frames

Picture = Image.Image | np.ndarray | Tensor | bytes | str | os.PathLike[str]
_CHANNELS = (1, 3, 4)


def is_one_picture(value: object) -> bool:
    """Rather than a list of them, or an array or tensor with a dimension for the batch."""
    if isinstance(value, np.ndarray | Tensor):
        return value.ndim != 4
    return isinstance(value, Image.Image | bytes | str | os.PathLike) or not hasattr(value, "__iter__")


def open_picture(image: Picture) -> Image.Image:
    """Files, their bytes and open images are turned by their EXIF orientation. Arrays are RGB."""
    pictures = pictures_in(image)
    picture = next(pictures)
    if next(pictures, None) is not None:
        raise UserError(f"{_name(image)} has several frames: Detector.stream gives a result for each")
    return picture


def every_picture(source: Any) -> Iterator[Image.Image]:
    """Those of an image, a video, a folder, or an iterable of any of these."""
    if not is_one_picture(source):
        for each in source:
            yield from every_picture(each)
    elif isinstance(source, str | os.PathLike):
        for each in list_sources([os.fspath(source)]).sources:
            yield from pictures_in(each.address)
    else:
        yield from pictures_in(source)


def pictures_in(source: Picture) -> Iterator[Image.Image]:
    """An image's one picture, or each frame of a video or animation. An open image is one frame."""
    try:
        for picture in _decode(source):
            if 0 in picture.size:
                raise ImageError("no pixels")
            if picture is not source and picture.format is None:
                picture.info = {}  # with its EXIF block, a turned copy would be turned again
            yield picture
    except ImageError as error:
        raise UserError(f"{_name(source)}: {error}") from None


def read_file(file: Store) -> bytes:
    with _reading():
        return file.read("")


@contextmanager
def seekable(file: Store) -> Iterator[BinaryIO]:
    """A local file itself, or a temporary copy of a remote one."""
    with ExitStack() as opened:
        with _reading():
            source = opened.enter_context(file.stream(""))
            if not file.is_local:
                copy = opened.enter_context(TemporaryFile())
                shutil.copyfileobj(source, copy)
                copy.seek(0)
                source = copy
        yield source


@contextmanager
def _reading() -> Iterator[None]:
    try:
        yield
    except FileNotFoundError:
        raise ImageError("no such file") from None
    except Exception as error:  # each file system's client has its own, with no common base
        raise ImageError(
            getattr(error, "strerror", None) or f"cannot be read ({type(error).__name__})"
        ) from None


def is_animation(data: bytes) -> bool:
    """Whether a readable image has several frames or pages. A camera's JPEG may hold a second view."""
    try:
        with Image.open(io.BytesIO(data)) as image:
            return image.format != "MPO" and getattr(image, "is_animated", False)
    except DAMAGE:
        return True  # its second frame is damaged, which reading the frames will report


def jpeg_bytes(picture: Image.Image, quality: int = 90) -> bytes:
    buffer = io.BytesIO()
    picture.save(buffer, "JPEG", quality=quality)
    return buffer.getvalue()


def _decode(source: Picture) -> Iterator[Image.Image]:
    if isinstance(source, np.ndarray | Tensor):
        yield upright(_from_array(source))
    elif isinstance(source, Image.Image):
        yield _from_open_image(source)
    elif not isinstance(source, bytes | str | os.PathLike):
        kinds = "a path, a URL, bytes, a Pillow image, an array or a tensor"
        raise UserError(f"an image is {kinds}, and not {type(source).__name__}")
    elif not isinstance(source, bytes) and is_video_name(_name(source)):
        with seekable(Store(source)) as file:
            yield from (frame.picture for frame in video_frames(file))
    else:
        data = source if isinstance(source, bytes) else read_file(Store(source))
        first, _ = decode_upright(data)
        if is_animation(data):
            yield from (frame.picture for frame in animation_frames(io.BytesIO(data)))
        else:
            yield first


def _name(source: Picture) -> str:
    return Store(source).show() if isinstance(source, str | os.PathLike) else "the image"


def _from_open_image(image: Image.Image) -> Image.Image:
    """Pillow loads only the upper half of a 16-bit colour, so such a file is read again."""
    file = getattr(image, "fp", None)
    if file and not file.closed and image.mode in ("RGB", "RGBA") and is_deep(image) and not image.tell():
        file.seek(0)
        return decode_upright(file.read())[0]
    return upright(image)


def _from_array(given: np.ndarray | Tensor) -> Image.Image:
    """Channels may come first or last. Where both would fit, tensors have them first and arrays last."""
    array: Any = given
    if isinstance(given, Tensor):
        array = (given.float() if given.is_floating_point() else given).numpy(force=True)
    if array.ndim == 3 and array.shape[0] in _CHANNELS:
        is_first = isinstance(given, Tensor) or array.shape[2] not in _CHANNELS
        array = array.transpose(1, 2, 0) if is_first else array
    if not array.size or not (array.ndim == 2 or (array.ndim == 3 and array.shape[2] in _CHANNELS)):
        raise UserError(f"an array of shape {tuple(given.shape)} is not an image with 1, 3 or 4 channels")
    array = _in_bytes(array)
    return Image.fromarray(array[..., 0] if array.shape[2:] == (1,) else array)


def _in_bytes(array: np.ndarray) -> np.ndarray:
    if array.dtype == np.uint8:
        return array
    if array.dtype == np.uint16:
        return (array >> 8).astype(np.uint8)
    if array.dtype.kind not in "biuf":
        raise UserError(f"an array of type {array.dtype} is not an image")
    # Resizing can leave fractions a little outside their range.
    are_fractions = array.dtype.kind in "bf" and array.max() <= 1.2
    values = array * 255.0 if are_fractions else array
    if not (values.min() >= -50 * are_fractions and values.max() <= 306):
        raise UserError(
            f"an image's values run from 0 to 1 or from 0 to 255, and these from {array.min():.3g} to "
            f"{array.max():.3g}: leave out any normalisation"
        )
    return values.round().clip(0, 255).astype(np.uint8)
