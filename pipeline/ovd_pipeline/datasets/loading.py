"""Opening a planned image, and settling what only its pixels can tell. Every stage goes through this."""

import io
from collections import Counter, deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import NamedTuple, TypeVar

from PIL import Image

from ovd_manifests.images import Header, ImageError, decode_image, read_header, storable
from ovd_manifests.records import ImageRecord, ObjectRecord
from ovd_manifests.skipped import Skip, skip_image
from ovd_manifests.store import Store
from ovd_pipeline.datasets.formats.img2dataset import ArchiveReader
from ovd_pipeline.datasets.formats.labelme import embedded_image
from ovd_pipeline.datasets.framing import (
    Framing,
    Size,
    drawn_orientation,
    oriented_size,
    other_declared_size,
    rule_out,
    same_shape,
)
from ovd_pipeline.datasets.geometry import clip_box, scale_box
from ovd_pipeline.datasets.masks import resize_mask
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
    def __init__(self, spec: Spec, with_captions: bool, framing: Framing) -> None:
        self.spec = spec
        self.framing = framing
        self.folders = [Store(folder) for folder in spec.images]
        self.min_side = 1.0 if with_captions else 1e-6  # evaluation needs even the smallest boxes
        self.archives = ArchiveReader(Store(spec.annotations)) if spec.format == "webdataset" else None

    def load(self, planned: PlannedImage, crashers: frozenset[int] = frozenset()) -> Loaded:
        record = planned.record
        counts = Counter[str]()
        try:
            if planned.number in crashers:
                raise ImageError("image crashes its decoder")
            data = self._read(planned)
            header = read_header(io.BytesIO(data))
            record.orientation = drawn_orientation(header, record, self.spec.exif, self.framing.exif)
            drawn_size = self._drawn_size(header, record)
            data = storable(data)
            pixels = decode_image(data, record.orientation)
        except ImageError as error:
            return Loaded(record, b"", None, skip_image(record, str(error)), counts)
        counts["images_rotated"] += record.orientation != 1
        if drawn_size and not self.spec.has_fractions:
            counts["images_resized"] += 1
        else:
            counts["size_mismatches"] += bool(record.width) and (record.width, record.height) != pixels.size
        record.width, record.height = pixels.size

        kept = []
        skips = []
        for item in record.objects:
            if drawn_size:
                _resize_object(item, drawn_size, pixels.size)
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
        folder = self.folders[planned.file.folder]
        name = planned.file.name
        if self.spec.format == "labelme" and name.lower().endswith(".json"):
            return embedded_image(folder.address(name))
        return folder.read(name)

    def _drawn_size(self, header: Header, record: ImageRecord) -> Size | None:
        """The size that the boxes' numbers belong to, if it is not the picture's."""
        if self.spec.has_fractions:
            return 1, 1
        size = oriented_size(header, record.orientation)
        declared = other_declared_size(header, record, size)
        if declared is None or not record.objects or self.framing.has_wrong_sizes:
            return None
        if self.spec.sizes == "scale":
            return declared
        if rule_out(record.objects, declared, size):
            return None
        if not same_shape(declared, size):
            raise ImageError("image of another shape than its declared size")
        return declared


def _resize_object(item: ObjectRecord, old: Size, new: Size) -> None:
    across, down = new[0] / old[0], new[1] / old[1]
    x, y, width, height = (round(value, 3) for value in scale_box(item.bbox, across, down))
    item.bbox = x, y, width, height
    if item.area:
        item.area *= across * down
    if item.segmentation:
        item.segmentation = resize_mask(item.segmentation, old, new)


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
