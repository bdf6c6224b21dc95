"""The references stage: a few objects of each class in, their crops' CLIP embeddings out."""

from functools import partial

import numpy as np

from ovd_corpus.image_encoder import ImageEncoder
from ovd_manifests.arrays import array_bytes
from ovd_pipeline.datasets.loading import prefetch
from ovd_pipeline.datasets.plan import PlannedImage
from ovd_pipeline.engine.devices import worker_device
from ovd_pipeline.engine.ledger import Receipt
from ovd_pipeline.engine.task import Hardware
from ovd_pipeline.jobs.shards.context import Context


class ReferenceStage:
    def __init__(self, context: Context, units: list[np.ndarray], hardware: Hardware) -> None:
        self.context = context
        self.units = units
        self.threads = hardware.threads
        model = context.ledger.claim.models["text_encoder"]
        self.encoder = ImageEncoder(model.name, model.revision, worker_device(hardware))

    def __call__(self, unit: int) -> Receipt:
        """A row for each of the unit's objects, of zeros if it turns out to have no crop."""
        context = self.context
        numbers = self.units[unit].tolist()
        rows = {number: row for row, number in enumerate(numbers)}
        crashers = context.crashers()
        embeddings = np.zeros((len(numbers), self.encoder.width), np.float16)
        images = context.images_holding(numbers)
        waiting: dict[int, np.ndarray] = {}
        for crops in prefetch(
            partial(self._crops, rows=rows, crashers=crashers), images, self.threads, ahead=64
        ):
            waiting |= crops
            if len(waiting) >= 256:
                self._embed(waiting, embeddings)
        self._embed(waiting, embeddings)
        name = context.ledger.scratch(f"references/{unit:06d}.npy")
        return Receipt(context.ledger.write(name, array_bytes(embeddings)))

    def _crops(
        self, image: PlannedImage, rows: dict[int, int], crashers: frozenset[int]
    ) -> dict[int, np.ndarray]:
        crops = self.context.crop_objects(image, rows, crashers)
        return {rows[each.number]: self.encoder.prepare(each.pixels) for each in crops}

    def _embed(self, waiting: dict[int, np.ndarray], embeddings: np.ndarray) -> None:
        embeddings[list(waiting)] = self.encoder.encode(list(waiting.values()))
        waiting.clear()
