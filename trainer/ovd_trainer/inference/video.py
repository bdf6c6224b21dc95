"""Reading the frames of videos and animations, and writing a video."""

import struct
from collections.abc import Iterator
from contextlib import contextmanager
from fractions import Fraction
from types import ModuleType
from typing import Any, BinaryIO, NamedTuple

from PIL import Image, ImageSequence

from ovd_manifests.images import MAX_PIXELS, ImageError, upright

VIDEO_ENDINGS = (
    *(".mp4", ".m4v", ".mov", ".mkv", ".webm", ".avi", ".mpg", ".mpeg"),
    *(".mts", ".m2ts", ".wmv", ".flv", ".ogv", ".3gp"),
)
# FFmpeg also knows playlists, which would have it open other files and addresses.
CONTAINERS = "mov,matroska,avi,mpeg,mpegvideo,mpegts,asf,flv,ogg,h264,hevc"
TICK = Fraction(1, 90_000)  # of a second: the unit of time in a written video
UNTIMED_SECONDS = 0.1  # for a frame or page with no duration, as in browsers
ENOUGH_FRAMES = 0.9  # of those that a video declares; trimming a clip leaves a few unused
# What Pillow raises for a frame that is damaged.
DAMAGE = (
    OSError,
    ValueError,
    SyntaxError,
    EOFError,
    LookupError,
    TypeError,
    struct.error,
    Image.DecompressionBombError,
)


class Frame(NamedTuple):
    number: int  # from 0
    time: float  # seconds from the first frame
    rate: float  # frames in a second, on average
    picture: Image.Image


def is_video_name(name: str) -> bool:
    return name.lower().endswith(VIDEO_ENDINGS)


def import_av() -> ModuleType:
    try:
        import av
    except ImportError:
        raise ImageError(
            "video needs PyAV: install ovdkit's `video` extra, or run `pip install av`"
        ) from None
    return av


def video_frames(file: BinaryIO, every: int = 1) -> Iterator[Frame]:
    """Upright, as a player shows them. After the last readable frame of a damaged file comes an error."""
    av = import_av()
    count = 0
    try:
        with av.open(file, "r", container_options={"format_whitelist": CONTAINERS}) as container:
            if not container.streams.video:
                raise ImageError("no video in the file")
            stream = container.streams.video[0]
            rate = float(stream.average_rate or stream.guessed_rate or 25)
            start = None
            for count, frame in enumerate(container.decode(stream), 1):
                time = (count - 1) / rate if frame.time is None else frame.time
                start = time if start is None else start
                if (count - 1) % every == 0:
                    picture = Image.fromarray(frame.to_ndarray(format="rgb24"))
                    turned = picture.rotate(frame.rotation, expand=True) if frame.rotation else picture
                    yield Frame(count - 1, time - start, rate, turned)
            if count < max(1, ENOUGH_FRAMES * stream.frames):
                raise _damage(count)
    except (av.FFmpegError, OSError):
        raise _damage(count) from None


def animation_frames(file: BinaryIO, every: int = 1) -> Iterator[Frame]:
    """Of a GIF, an animated WebP or PNG, or a TIFF of several pages."""
    time = 0.0
    count = 0
    try:
        for image in ImageSequence.Iterator(Image.open(file)):
            if image.width * image.height > MAX_PIXELS:
                raise _damage(count)
            image.load()
            seconds = (image.info.get("duration") or 0) / 1000 or UNTIMED_SECONDS
            if count % every == 0:
                yield Frame(count, time, 1 / seconds, upright(image.copy()))
            time += seconds
            count += 1
    except DAMAGE:
        raise _damage(count) from None


class VideoWriter:
    """H.264, which browsers play. Frames keep their own times."""

    def __init__(self, container: Any, size: tuple[int, int], rate: float) -> None:
        self._container = container
        frames_a_second = Fraction(max(rate, 0.001)).limit_denominator(1001)
        self._stream = container.add_stream("libx264", frames_a_second, {"preset": "veryfast", "crf": "20"})
        codec = self._stream.codec_context
        codec.width, codec.height = _even(size)
        codec.pix_fmt = "yuv420p"
        codec.time_base = TICK
        self._last_tick = -1

    def add(self, picture: Image.Image, time: float) -> None:
        frame = import_av().VideoFrame.from_image(picture.crop((0, 0, *_even(picture.size))))
        self._last_tick = max(round(time / TICK), self._last_tick + 1)
        frame.pts = self._last_tick
        frame.time_base = TICK
        self._container.mux(self._stream.encode(frame))

    def flush(self) -> None:
        self._container.mux(self._stream.encode())


@contextmanager
def write_video(file: BinaryIO, size: tuple[int, int], rate: float) -> Iterator[VideoWriter]:
    with import_av().open(file, "w", "mp4") as container:
        writer = VideoWriter(container, size, rate)
        yield writer
        writer.flush()


def _even(size: tuple[int, int]) -> tuple[int, int]:
    """H.264 stores colour for each two by two pixels."""
    return size[0] + size[0] % 2, size[1] + size[1] % 2


def _damage(frames_read: int) -> ImageError:
    return ImageError(
        f"truncated or damaged after {frames_read:,} frames" if frames_read else "unreadable video"
    )
