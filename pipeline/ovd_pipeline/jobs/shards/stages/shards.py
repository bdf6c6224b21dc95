"""The shards stage: a run of consecutive images in, with their captions embedded, one tar file out."""

import io
from collections import Counter
from functools import partial

from ovd_manifests.captions import CaptionRow, captions_name, read_captions
from ovd_manifests.checksums import file_info
from ovd_manifests.errors import UserError
from ovd_manifests.records import ImageRecord, all_captions, described_phrases
from ovd_manifests.shards import Sample, shard_name, write_shard
from ovd_pipeline.datasets.loading import prefetch
from ovd_pipeline.engine.devices import load_text_encoder
from ovd_pipeline.engine.ledger import Receipt
from ovd_pipeline.engine.task import Hardware
from ovd_pipeline.jobs.shards.context import Context


class ShardStage:
    def __init__(self, context: Context, hardware: Hardware) -> None:
        self.context = context
        self.threads = hardware.threads
        self.encoder = load_text_encoder(context.ledger.claim.models["text_encoder"], hardware)

    def __call__(self, unit: int) -> Receipt:
        context = self.context
        counts = Counter[str]()
        receipt = Receipt({})
        rows = self._caption_rows(unit) if context.with_captions else None
        load = partial(context.loader.load, crashers=context.crashers())
        kept: list[tuple[bytes, ImageRecord]] = []
        for loaded in prefetch(load, context.images_to_shard(unit), self.threads, ahead=self.threads):
            receipt.skips += loaded.skips
            counts += loaded.counts
            if loaded.pixels is not None:
                if rows is not None:
                    self._attach_captions(loaded.record, loaded.data, rows, counts)
                kept.append((loaded.data, loaded.record))
        if kept:
            receipt.files = context.ledger.write(shard_name(unit), self._tar(unit, kept, counts))
        records = [record for _, record in kept]
        counts.update(images=len(records), objects=sum(len(record.objects) for record in records))
        if context.spec.has_image_captions:
            counts["image_captions"] = sum(len(record.captions) for record in records)
        receipt.counts = dict(counts)
        receipt.class_counts = count_classes(records)
        return receipt

    def _caption_rows(self, unit: int) -> dict[tuple[str, str], CaptionRow]:
        context = self.context
        names = map(captions_name, context.caption_units_of(unit))
        return {
            (row.image_id, row.object_id): row for n in names for row in read_captions(context.ledger.out, n)
        }

    def _attach_captions(
        self, record: ImageRecord, data: bytes, rows: dict[tuple[str, str], CaptionRow], counts: Counter[str]
    ) -> None:
        checksum = file_info(data).sha256
        for item in record.objects:
            if item.crowd:
                counts["crowds"] += 1
                continue
            row = rows.get((record.id, item.id))
            if row is None or row.image_sha256 != checksum:
                raise UserError(
                    f"image {record.file_name} has changed since it was captioned: "
                    "restore it, or use another --out"
                )
            item.captions = row.captions
            item.descriptions = row.descriptions
            item.negatives = row.negatives
            counts["objects_described"] += bool(row.descriptions)
            counts["descriptions"] += len(row.descriptions)
            counts["negatives"] += len(row.negatives)
            counts["captions"] += len(row.captions)
            counts["objects_short_of_captions"] += len(row.captions) < self.context.spec.captions_per_object

    def _tar(self, unit: int, kept: list[tuple[bytes, ImageRecord]], counts: Counter[str]) -> memoryview:
        texts = [all_captions(record) + described_phrases(record) for _, record in kept]
        truncated = self.encoder.truncated
        per_image = self.encoder.encode_groups(texts)
        counts["texts_truncated"] += self.encoder.truncated - truncated
        buffer = io.BytesIO()
        write_shard(buffer, unit, (Sample(*image, rows) for image, rows in zip(kept, per_image, strict=True)))
        return buffer.getbuffer()


def count_classes(records: list[ImageRecord]) -> dict[int, tuple[int, int]]:
    """Objects and images by class row. Crowds are not counted, since nothing trains on them."""
    objects = Counter[int]()
    images = Counter[int]()
    for record in records:
        rows = [row for item in record.objects if not item.crowd for row in item.classes] + record.concepts
        objects.update(rows)
        images.update(set(rows))
    return {row: (objects[row], images[row]) for row in objects}
