"""The captions stage: a run of consecutive objects in, one parquet file out."""

from collections.abc import Iterator, Sequence
from functools import partial
from itertools import chain, islice
from typing import NamedTuple

import numpy as np
import torch

from ovd_manifests.captions import CaptionRow, captions_bytes, captions_name
from ovd_manifests.errors import UserError
from ovd_pipeline.captioning.loading import load_captioner
from ovd_pipeline.captioning.sampler import Crop, Sampler
from ovd_pipeline.captioning.shared_prompt import SharedPromptDecoder
from ovd_pipeline.datasets.loading import prefetch
from ovd_pipeline.datasets.plan import PlannedImage
from ovd_pipeline.engine.devices import worker_device
from ovd_pipeline.engine.ledger import Receipt
from ovd_pipeline.engine.task import Hardware
from ovd_pipeline.jobs.shards.context import Context

SAMPLES_PER_BATCH = {"cpu": 384, "cuda": 6144}  # on a CPU, for each of up to four threads


class _Prepared(NamedTuple):
    row: CaptionRow
    crop: Crop
    class_row: int
    clip_pixels: np.ndarray  # for selection; otherwise empty


class CaptionStage:
    def __init__(self, context: Context, hardware: Hardware) -> None:
        self.context, self.threads, spec = context, hardware.threads, context.spec
        device = worker_device(hardware)
        self.captioner = load_captioner(context.ledger.claim.models["captioner"], spec, device)
        self.sampler, self.selector = Sampler(self.captioner, spec), None
        if spec.select == "clip":
            from ovd_pipeline.jobs.shards.stages.selecting import ClipSelector  # open_clip is slow to import

            self.selector = ClipSelector(context, self.sampler.rules, device)
        samples = SAMPLES_PER_BATCH[device.type] * (1 if hardware.gpus else min(4, hardware.threads))
        self.batch_size = spec.batch_objects or max(1, samples // max(24, self.sampler.max_samples))

    def __call__(self, unit: int) -> Receipt:
        rows: list[CaptionRow] = []
        # The next batch is decoded and cropped while the model works on this one.
        for batch in prefetch(list, self._batches(unit), threads=1, ahead=1):
            for prepared, captions in zip(batch, self._caption_within_memory(batch), strict=True):
                prepared.row.captions = captions
                rows.append(prepared.row)
        return Receipt(self.context.ledger.write(captions_name(unit), captions_bytes(rows)))

    def _batches(self, unit: int) -> Iterator[Iterator[_Prepared]]:
        objects, size = self.context.objects_of(unit), self.batch_size
        prepare = partial(self._prepare, objects=objects, crashers=self.context.crashers())
        images = self.context.images_to_caption(unit)
        crops = chain.from_iterable(prefetch(prepare, images, self.threads, ahead=2 * self.threads))
        return (islice(crops, size) for _ in range(0, len(objects), size))

    def _prepare(self, image: PlannedImage, objects: range, crashers: frozenset[int]) -> list[_Prepared]:
        image_id = image.record.id
        return [
            _Prepared(
                CaptionRow(image_id, item.id, item.names[0], item.bbox, [], checksum),
                Crop(f"{image_id}/{item.id}", item.names[0], self.captioner.prepare(pixels)),
                item.classes[0],
                self.selector.images.prepare(pixels) if self.selector else np.empty(0),
            )
            for _, item, pixels, checksum in self.context.crop_objects(image, objects, crashers)
        ]

    def _caption(self, batch: Sequence[_Prepared]) -> list[list[str]]:
        _, crops, class_rows, clip_pixels = zip(*batch, strict=True)
        if self.selector:
            return self.selector.caption(self.sampler, crops, clip_pixels, class_rows)
        return self.sampler.caption(crops)

    def _caption_within_memory(self, objects: Sequence[_Prepared]) -> list[list[str]]:
        """When the GPU runs out of memory, batches are halved from then on."""
        captions: list[list[str]] = []
        while batch := objects[len(captions) : len(captions) + self.batch_size]:
            try:
                captions += self._caption(batch)
                continue
            except torch.OutOfMemoryError:
                if len(batch) == 1:
                    raise UserError("the GPU has too little free memory to caption even one crop") from None
            self.batch_size = len(batch) // 2
            if isinstance(decoder := getattr(self.captioner, "decoder", None), SharedPromptDecoder):
                decoder.release()
            torch.cuda.empty_cache()
        return captions
