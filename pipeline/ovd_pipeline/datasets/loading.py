"""Opening a planned image, and settling what only its pixels can tell. Every stage goes through this."""

import io
from collections import Counter, deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import NamedTuple, TypeVar

from PIL import Image

from ovd_manifests.images import QUARTER_TURNS, Header, ImageError, decode_image, read_header, storable
from ovd_manifests.records import ImageRecord
from ovd_manifests.skipped import Skip, skip_image
from ovd_manifests.store import Store
from ovd_pipeline.datasets.geometry import clip_box
from ovd_pipeline.datasets.img2dataset import ArchiveReader
from ovd_pipeline.datasets.plan import PlannedImage
from ovd_pipeline.datasets.spec import Spec

A = TypeVar("A")
B = TypeVar("B")


class Loaded(NamedTuple):
    record: ImageRecord  # with its true size, and only the objects that are kept
    data: bytes
    pixels: Image.Image | None  # None if the image is skipped
    skips: list[Skip]
    counts: Counter[str]


class Loader:
    def __init__(self, spec: Spec, with_captions: bool) -> None:
        self.spec, self.folders = spec, [Store(folder) for folder in spec.images]
        self.min_side = 1.0 if with_captions else 1e-6  # evaluation needs even the smallest boxes
        self.archives = ArchiveReader(Store(spec.annotations)) if spec.format == "webdataset" else None

    def load(self, planned: PlannedImage, crashers: frozenset[int] = frozenset()) -> Loaded:
        record, counts = planned.record, Counter[str]()
        try:
            if planned.number in crashers:
                raise ImageError("image crashes its decoder")
            data = self._read(planned)
            record.orientation = self._orientation(read_header(io.BytesIO(data)), record)
            data = storable(data)
            pixels = decode_image(data, record.orientation)
        except ImageError as error:
            return Loaded(record, b"", None, skip_image(record, str(error)), counts)
        counts["images_rotated"] += record.orientation != 1
        counts["size_mismatches"] += bool(record.width) and (record.width, record.height) != pixels.size
        record.width, record.height = pixels.size

        kept, skips = [], []
        for item in record.objects:
            if self.spec.format == "yolo":
                x, y, width, height = (
                    round(v * s, 3) for v, s in zip(item.bbox, pixels.size * 2, strict=True)
                )
                item.bbox = x, y, width, height
            box = clip_box(item.bbox, *pixels.size)
            if min(box[2:]) < self.min_side:
                reason = "degenerate box" if min(item.bbox[2:]) < self.min_side else "box outside the image"
                skips.append(Skip(record.id, item.id, reason, item.names[0]))
                continue
            counts["boxes_clipped"] += box != item.bbox
            item.bbox = box
            kept.append(item)
        record.objects = kept
        return Loaded(record, data, pixels, skips, counts)

    def _read(self, planned: PlannedImage) -> bytes:
        if self.archives:
            return self.archives.read(planned.file.name, planned.record.id)
        return self.folders[planned.file.folder].read(planned.file.name)

    def _orientation(self, header: Header, record: ImageRecord) -> int:
        if self.spec.exif == "ignore":
            return 1
        # Label Studio can declare the unturned size for boxes drawn on the turned picture; they give it away.
        size = record.width, record.height
        is_turned = not _boxes_fit(record, *size) and _boxes_fit(record, *reversed(size))
        is_as_stored = header.orientation in QUARTER_TURNS and size == header.size != size[::-1]
        return 1 if is_as_stored and not is_turned and self.spec.exif == "auto" else header.orientation


def _boxes_fit(record: ImageRecord, width: int, height: int) -> bool:
    return all(x + w <= width + 2 and y + h <= height + 2 for x, y, w, h in (o.bbox for o in record.objects))


def prefetch(function: Callable[[A], B], items: Iterable[A], threads: int, ahead: int) -> Iterator[B]:
    """`map` on background threads, in order, and at most `ahead` items before the consumer."""
    with ThreadPoolExecutor(threads) as pool:
        waiting: deque[Future[B]] = deque()
        for item in items:
            waiting.append(pool.submit(function, item))
            if len(waiting) > ahead:
                yield waiting.popleft().result()
        while waiting:
            yield waiting.popleft().result()
