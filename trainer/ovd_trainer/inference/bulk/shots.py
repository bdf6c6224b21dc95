"""Sources as a stream of shots. A shot is an image, or one frame of a video."""

import hashlib
import io
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

from PIL import Image

from ovd_manifests.images import ImageError, decode_upright
from ovd_manifests.store import Store
from ovd_trainer.inference.ahead import ahead
from ovd_trainer.inference.bulk.journal import Entry, Journal, digest_of
from ovd_trainer.inference.bulk.names import frame_stem
from ovd_trainer.inference.bulk.sources import Source
from ovd_trainer.inference.pictures import is_animation, read_file, seekable
from ovd_trainer.inference.video import Frame, animation_frames, import_av, video_frames

HELD_PIXELS = 16_000_000


class Skip(NamedTuple):
    source: Source
    reason: str


@dataclass
class Shot:
    source: Source
    digest: str  # of the source's bytes
    data: bytes = b""  # an image's file
    frame: Frame | None = None
    known: Entry | None = None  # what an earlier run found here
    decoded: Image.Image | None = None

    @property
    def stem(self) -> str:
        return frame_stem(self.source.stem, self.frame.number if self.frame else None)

    def picture(self) -> Image.Image:
        """Decoded on demand, since an image that is known may not need to be."""
        if self.decoded is None:
            self.decoded = self.frame.picture if self.frame else decode_upright(self.data)[0]
        return self.decoded

    def hand_over(self) -> Image.Image:
        """The picture for the model. A very large one is decoded again later, rather than held meanwhile."""
        picture = self.picture()
        if picture.width * picture.height > HELD_PIXELS:
            self.decoded = None
        return picture


class _Animation(NamedTuple):
    source: Source
    data: bytes


def read_shots(
    sources: Sequence[Source], journal: Journal, every: int, depth: int, skip: Callable[[Skip], None]
) -> Iterator[Shot]:
    """In order, reading `depth` files ahead. Of a video, one frame in `every`."""
    for item in ahead(partial(_read_image, journal), sources, depth):
        if isinstance(item, Shot):
            yield item
        elif isinstance(item, Skip):
            skip(item)
        else:
            try:
                yield from _read_frames(item, journal, every)
            except ImageError as error:
                skip(Skip(item if isinstance(item, Source) else item.source, str(error)))


def _read_image(journal: Journal, source: Source) -> Shot | Skip | _Animation | Source:
    """Whatever has frames is left to the caller, which takes them one at a time."""
    if source.is_video:
        return source
    try:
        data = read_file(Store(source.address))
        shot = Shot(source, digest_of(data), data)
        shot.known = journal.find(shot.stem, shot.digest)
        if not shot.known:
            shot.picture()
            if is_animation(data):
                return _Animation(source, data)
        return shot
    except ImageError as error:
        return Skip(source, str(error))


def _read_frames(item: Source | _Animation, journal: Journal, every: int) -> Iterator[Shot]:
    import_av()  # even an animation's drawn frames become a video
    source = item if isinstance(item, Source) else item.source
    with seekable(Store(item.address)) if isinstance(item, Source) else io.BytesIO(item.data) as file:
        digest = hashlib.file_digest(file, "sha256").hexdigest()  # type: ignore[call-overload]
        file.seek(0)
        for frame in (video_frames if source.is_video else animation_frames)(file, every):
            shot = Shot(source, digest, frame=frame)
            shot.known = journal.find(shot.stem, digest)
            yield shot
