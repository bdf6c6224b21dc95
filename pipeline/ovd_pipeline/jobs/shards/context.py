"""What the stages of one run share. The driver builds it without loading torch, and workers unpickle it."""

import uuid
from collections import Counter
from collections.abc import Callable, Container, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import PurePosixPath
from typing import NamedTuple

from PIL import Image

from ovd_manifests.checksums import file_info
from ovd_manifests.errors import UserError
from ovd_manifests.records import ObjectRecord
from ovd_manifests.store import Store
from ovd_pipeline.datasets.formats.img2dataset import ArchiveReader, Places, parse_places
from ovd_pipeline.datasets.framing import Framing
from ovd_pipeline.datasets.geometry import crop_with_margin
from ovd_pipeline.datasets.loading import Loader
from ovd_pipeline.datasets.plan import PlannedImage
from ovd_pipeline.datasets.spec import Spec
from ovd_pipeline.engine.ledger import Ledger
from ovd_pipeline.jobs.shards.stored_plan import StoredImages

CLASS_MEANS = "class-means.npy"  # a scratch file, for select=clip


class Cropped(NamedTuple):
    number: int  # among all the plan's objects
    item: ObjectRecord
    pixels: Image.Image
    image_sha256: str


@dataclass
class Context:
    spec: Spec
    with_captions: bool
    ledger: Ledger
    images: StoredImages
    shard_starts: list[int]
    framing: Framing
    to_describe: Store | None = None  # an output whose captions are kept, so that only questions are asked

    @cached_property
    def loader(self) -> Loader:
        loader = Loader(self.spec, self.with_captions, self.framing)
        if loader.archives:
            loader.archives = ArchiveReader(loader.archives.store, self._read_places)
        return loader

    def places_name(self, archive: str) -> str:
        """The scratch file that says where in this tar file each image is."""
        return self.ledger.scratch(f"archives/{archive}.json")

    def _read_places(self, archive: str) -> Places:
        return parse_places(self.ledger.out.read(self.places_name(archive)))

    @property
    def unit_objects(self) -> int:
        return self.ledger.claim.units["objects"]

    def objects_of(self, caption_unit: int) -> range:
        start = caption_unit * self.unit_objects
        return range(start, min(start + self.unit_objects, int(self.images.first_objects[-1])))

    def caption_units_of(self, shard: int) -> range:
        start, stop = self.images.first_objects[self.shard_starts[shard : shard + 2]]
        return range(start // self.unit_objects, -(-stop // self.unit_objects))

    def images_to_caption(self, unit: int) -> Iterator[PlannedImage]:
        return self.images_holding(self.objects_of(unit))

    def images_to_shard(self, unit: int) -> Iterator[PlannedImage]:
        return self._read(*self.shard_starts[unit : unit + 2])

    def images_holding(self, objects: Sequence[int]) -> Iterator[PlannedImage]:
        """The images from that of the first of these sorted objects to that of the last."""
        return self._read(*self.images.holding(objects[0], objects[-1] + 1))

    def numbers_of(self, image: PlannedImage, wanted: Container[int]) -> dict[str, int]:
        """The numbers of those of the image's objects that are wanted, by id. Crowds have none."""
        captioned = (item for item in image.record.objects if not item.crowd)
        numbered = enumerate(captioned, int(self.images.first_objects[image.number]))
        return {item.id: number for number, item in numbered if number in wanted}

    def crop_objects(
        self, image: PlannedImage, wanted: Container[int], crashers: frozenset[int]
    ) -> Iterator[Cropped]:
        """Those of the image's objects whose numbers are wanted, unless they turn out to be skipped."""
        if numbers := self.numbers_of(image, wanted):
            record, data, pixels, _, _ = self.loader.load(image, crashers)
            checksum = file_info(data).sha256
            for item in record.objects:
                if pixels is not None and item.id in numbers:
                    yield Cropped(
                        numbers[item.id],
                        item,
                        crop_with_margin(pixels, item.bbox, self.spec.margin),
                        checksum,
                    )

    def probe(self, images_of: Callable[[int], Iterator[PlannedImage]], unit: int) -> None:
        """Decode a unit's images one by one, each behind a marker that a crash would leave standing."""
        out = self.ledger.out
        crashers = self.crashers()
        loader = self.loader
        for image in images_of(unit):
            marker = self.ledger.scratch(f"crashes/{image.number}.{uuid.uuid4().hex}")
            out.write(marker, b"")
            loader.load(image, crashers)
            out.remove(marker)

    def crashers(self) -> frozenset[int]:
        """Images that were being decoded in two crashes. One could be a coincidence."""
        markers = self.ledger.out.sizes(self.ledger.scratch("crashes"))
        counts = Counter(int(PurePosixPath(name).stem) for name in markers)
        return frozenset(number for number, count in counts.items() if count > 1)

    def _read(self, start: int, stop: int) -> Iterator[PlannedImage]:
        if not self.ledger.out.exists(self.images.name):
            raise UserError(
                f"a worker cannot see {self.ledger.out.root}: it must be storage that all nodes share"
            )
        return self.images.read(start, stop)
