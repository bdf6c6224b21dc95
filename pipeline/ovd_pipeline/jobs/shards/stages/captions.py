"""The captions stage: a run of consecutive objects in, one parquet file out."""

from collections.abc import Iterator, Sequence
from functools import partial
from itertools import chain, islice
from typing import NamedTuple

import msgspec
import numpy as np
import torch

from ovd_corpus.fast_paths import FastPaths
from ovd_manifests.captions import CaptionRow, captions_bytes, captions_name, read_captions
from ovd_manifests.errors import UserError
from ovd_pipeline.captioning.caption_rules import samples_per_round
from ovd_pipeline.captioning.files import is_served
from ovd_pipeline.captioning.interface import Crop, Texts, Writer
from ovd_pipeline.captioning.loading import load_writer
from ovd_pipeline.captioning.local import LocalWriter
from ovd_pipeline.captioning.served import ServedWriter
from ovd_pipeline.datasets.loading import prefetch
from ovd_pipeline.datasets.plan import PlannedImage
from ovd_pipeline.engine.devices import worker_device
from ovd_pipeline.engine.ledger import Receipt
from ovd_pipeline.engine.task import Hardware
from ovd_pipeline.jobs.shards.context import Context, Cropped

SAMPLES_ON_A_GPU = 6144  # in a batch
SAMPLES_ON_A_THREAD = 384  # for each of up to four


class _Prepared(NamedTuple):
    row: CaptionRow
    crop: Crop  # with no pixels if the writer has no work on it
    class_row: int
    clip_pixels: np.ndarray  # for selection; otherwise empty


class CaptionStage:
    def __init__(self, context: Context, hardware: Hardware) -> None:
        self.context = context
        self.threads = hardware.threads
        self.fast_paths = FastPaths()
        spec = context.spec
        device = worker_device(hardware)
        if context.to_describe:
            spec = msgspec.structs.replace(spec, captions_per_object=0)
        model = context.ledger.claim.models["captioner"]
        self.writer: Writer
        if is_served(spec.captioner):
            self.writer = ServedWriter(model, spec, spec.server_requests, spec.server_samples)
        else:
            self.writer = load_writer(model, spec, device, self.fast_paths)
        if not (context.spec.captions_per_object or self.writer.answers_questions):
            raise UserError(
                f"captioner '{spec.captioner}' answers no questions, so it gives no descriptions: "
                "use a chat model, or ask it for captions"
            )
        if isinstance(self.writer, LocalWriter):
            self.writer.speed_up(self.fast_paths, spec.compile, spec.triton, spec.cuda_graphs)
        self.selector = None
        if spec.selects:
            from ovd_pipeline.jobs.shards.stages.selecting import ClipSelector  # open_clip is slow to import

            rules = self.writer.sampler.rules if isinstance(self.writer, LocalWriter) else None
            self.selector = ClipSelector(context, rules, device)
        samples = SAMPLES_ON_A_GPU if hardware.gpus else SAMPLES_ON_A_THREAD * min(4, hardware.threads)
        self.batch_size = spec.batch_objects or max(1, samples // max(24, samples_per_round(spec)))
        if is_served(spec.captioner):
            self.batch_size = max(self.batch_size, 4 * spec.server_requests)

    def __call__(self, unit: int) -> Receipt:
        rows: list[CaptionRow] = []
        # The next batch is decoded and cropped while the model works on this one.
        for batch in prefetch(list, self._batches(unit, rows), threads=1, ahead=1):
            for (row, *_), texts in zip(batch, self._write_within_memory(batch), strict=True):
                row.captions, row.descriptions, row.negatives = texts
        if self.context.to_describe:
            earlier = read_captions(self.context.to_describe, captions_name(unit))
            rows = _with_descriptions(earlier, rows)
        return Receipt(self.context.ledger.write(captions_name(unit), captions_bytes(rows)))

    def _batches(self, unit: int, rows: list[CaptionRow]) -> Iterator[Iterator[_Prepared]]:
        """Of the objects that the writer has work on. Every object's row is added to `rows` on the way."""
        objects, size = self.context.objects_of(unit), self.batch_size
        prepare = partial(self._prepare, objects=objects, crashers=self.context.crashers())
        images = self.context.images_to_caption(unit)

        def with_work() -> Iterator[_Prepared]:
            for each in chain.from_iterable(prefetch(prepare, images, self.threads, ahead=2 * self.threads)):
                rows.append(each.row)
                if self.writer.has_work(each.crop):
                    yield each

        crops = with_work()
        return (islice(crops, size) for _ in range(0, len(objects), size))

    def _prepare(self, image: PlannedImage, objects: range, crashers: frozenset[int]) -> list[_Prepared]:
        cropped = self.context.crop_objects(image, objects, crashers)
        return [self._prepare_object(image.record.id, each) for each in cropped]

    def _prepare_object(self, image_id: str, cropped: Cropped) -> _Prepared:
        item = cropped.item
        crop = Crop(f"{image_id}/{item.id}", item.names[0], None, area=item.bbox[2] * item.bbox[3])
        return _Prepared(
            CaptionRow(image_id, item.id, crop.name, item.bbox, [], cropped.image_sha256),
            crop._replace(pixels=self.writer.prepare(cropped.pixels)) if self.writer.has_work(crop) else crop,
            item.classes[0],
            self.selector.images.prepare(cropped.pixels) if self.selector else np.empty(0),
        )

    def _write(self, batch: Sequence[_Prepared]) -> list[Texts]:
        _, crops, class_rows, clip_pixels = zip(*batch, strict=True)
        if self.selector:
            return self.selector.write(self.writer, crops, clip_pixels, class_rows)
        return self.writer.write(crops)

    def _write_within_memory(self, objects: Sequence[_Prepared]) -> list[Texts]:
        """When the GPU runs out of memory, batches are halved from then on."""
        texts: list[Texts] = []
        while batch := objects[len(texts) : len(texts) + self.batch_size]:
            try:
                texts += self._write(batch)
                continue
            except torch.OutOfMemoryError:
                if len(batch) == 1:
                    raise UserError("the GPU has too little free memory to caption even one crop") from None
            self.batch_size = len(batch) // 2
            if isinstance(self.writer, LocalWriter):
                self.writer.release()
            torch.cuda.empty_cache()
        return texts


def _with_descriptions(earlier: list[CaptionRow], described: list[CaptionRow]) -> list[CaptionRow]:
    """An earlier row keeps its checksum, so that the shards stage notices an image that has changed since."""
    by_object = {(row.image_id, row.object_id): row for row in described}
    for row in earlier:
        if new := by_object.get((row.image_id, row.object_id)):
            row.descriptions = new.descriptions
            row.negatives = new.negatives
    return earlier
