"""What the stages of one run share. The driver builds it without loading torch, and workers unpickle it."""

import uuid
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from pathlib import PurePosixPath

from ovd_manifests.errors import UserError
from ovd_pipeline.datasets.spec import Spec
from ovd_pipeline.ledger import Ledger
from ovd_pipeline.loading import Loader
from ovd_pipeline.plan import PlannedImage, StoredImages


@dataclass
class Context:
    spec: Spec
    with_captions: bool
    ledger: Ledger
    images: StoredImages
    shard_starts: list[int]

    @cached_property
    def loader(self) -> Loader:
        return Loader(self.spec, self.with_captions)

    @property
    def unit_objects(self) -> int:
        return self.ledger.claim.units["objects"]

    def objects_of(self, caption_unit: int) -> range:
        start = caption_unit * self.unit_objects
        return range(start, min(start + self.unit_objects, self.images.first_objects[-1]))

    def images_to_caption(self, unit: int) -> Iterator[PlannedImage]:
        objects = self.objects_of(unit)
        return self._read(*self.images.holding(objects.start, objects.stop))

    def images_to_shard(self, unit: int) -> Iterator[PlannedImage]:
        return self._read(*self.shard_starts[unit : unit + 2])

    def probe(self, stage: str, unit: int) -> None:
        """Decode a unit's images one by one, each behind a marker that a crash would leave standing."""
        out, crashers, loader = self.ledger.out, self.crashers(), self.loader
        for image in self.images_to_caption(unit) if stage == "captions" else self.images_to_shard(unit):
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
