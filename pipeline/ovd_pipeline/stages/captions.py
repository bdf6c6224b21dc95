"""The captions stage: a run of consecutive objects in, one parquet file out."""

from collections.abc import Iterator, Sequence
from functools import partial
from itertools import chain, islice

import torch

from ovd_corpus.hardware import choose_dtype
from ovd_manifests.captions import CaptionRow, captions_bytes, captions_name
from ovd_manifests.errors import UserError
from ovd_manifests.store import describe
from ovd_pipeline.captioning.files import captioner_folder
from ovd_pipeline.captioning.sampler import Crop, Sampler
from ovd_pipeline.captioning.smolvlm import SmolVLM, load_model
from ovd_pipeline.geometry import crop_with_margin
from ovd_pipeline.ledger import Receipt
from ovd_pipeline.loading import prefetch
from ovd_pipeline.plan import PlannedImage
from ovd_pipeline.stages.context import Context
from ovd_pipeline.stages.devices import worker_device
from ovd_pipeline.task import Hardware


class CaptionStage:
    def __init__(self, context: Context, hardware: Hardware) -> None:
        self.context, self.loader, self.threads = context, context.loader, hardware.threads
        spec, model = context.spec, context.ledger.claim.models["captioner"]
        self.batch_size = spec.batch_objects or (256 if hardware.gpus else min(64, 16 * hardware.threads))
        device = worker_device(hardware)
        folder = captioner_folder(model.name, model.revision)
        self.captioner = SmolVLM(
            *load_model(folder, device, choose_dtype(device, spec.precision)), spec.prompt
        )
        self.sampler = Sampler(self.captioner, spec)

    def __call__(self, unit: int) -> Receipt:
        rows: list[CaptionRow] = []
        # The next batch is decoded and cropped while the model works on this one.
        for batch in prefetch(lambda take: take(), self._batch_makers(unit), threads=1, ahead=1):
            for (row, _), captions in zip(batch, self._caption([crop for _, crop in batch]), strict=True):
                row.captions = captions
                rows.append(row)
        return Receipt(self.context.ledger.write(captions_name(unit), captions_bytes(rows)))

    def _batch_makers(self, unit: int) -> Iterator[partial[list[tuple[CaptionRow, Crop]]]]:
        objects, size = self.context.objects_of(unit), self.batch_size
        crop = partial(self._crop_objects, objects=objects, crashers=self.context.crashers())
        images = (image for image in self.context.images_to_caption(unit) if image.record.objects)
        crops = chain.from_iterable(prefetch(crop, images, self.threads, ahead=2 * self.threads))
        for _ in range(0, len(objects), size):
            yield partial(list, islice(crops, size))

    def _crop_objects(
        self, image: PlannedImage, objects: range, crashers: frozenset[int]
    ) -> list[tuple[CaptionRow, Crop]]:
        first = self.context.images.first_objects[image.number]
        wanted = {
            item.id for item in image.record.objects[max(0, objects.start - first) : objects.stop - first]
        }
        record, data, pixels, _, _ = self.loader.load(image, crashers)
        if pixels is None:
            return []
        checksum, crops = describe(data).sha256, []
        for item in (item for item in record.objects if item.id in wanted):
            prepared = self.captioner.prepare(crop_with_margin(pixels, item.bbox, self.context.spec.margin))
            row = CaptionRow(record.id, item.id, item.names[0], item.bbox, [], checksum)
            crops.append((row, Crop(f"{record.id}/{item.id}", row.name, prepared)))
        return crops

    def _caption(self, crops: Sequence[Crop]) -> list[list[str]]:
        """When the GPU runs out of memory, batches are halved from then on."""
        captions: list[list[str]] = []
        while batch := crops[len(captions) : len(captions) + self.batch_size]:
            try:
                captions += self.sampler.caption(batch)
                continue
            except torch.OutOfMemoryError:
                if len(batch) == 1:
                    raise UserError("the GPU has too little free memory to caption even one crop") from None
            self.batch_size = len(batch) // 2
            self.captioner.release()
            torch.cuda.empty_cache()
        return captions
