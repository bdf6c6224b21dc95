"""The examples stage: a chunk in, its crops' CLIP embeddings and their texts out."""

import io
from collections import Counter
from functools import partial

import msgspec
import numpy as np
import pyarrow as pa

from ovd_corpus.image_encoder import ImageEncoder
from ovd_manifests.arrays import array_bytes, table_bytes
from ovd_manifests.images import ImageError, decode_image, read_header, storable
from ovd_manifests.records import ImageRecord
from ovd_pipeline.datasets.framing import drawn_orientation
from ovd_pipeline.datasets.geometry import clip_box, crop_with_margin
from ovd_pipeline.datasets.loading import prefetch
from ovd_pipeline.engine.devices import worker_device
from ovd_pipeline.engine.ledger import Ledger, Receipt
from ovd_pipeline.engine.task import Hardware
from ovd_pipeline.jobs.captioner.sources import Captioned, Chunk

SCHEMA = pa.schema({"crop": pa.int64(), "style": pa.string(), "text": pa.large_string()})
Prepared = tuple[np.ndarray, str, list[str]]  # a crop's pixels, style and texts


class ExampleStage:
    def __init__(self, ledger: Ledger, excluded: set[str], hardware: Hardware) -> None:
        self.ledger = ledger
        self.excluded = excluded
        self.threads = hardware.threads
        model = ledger.claim.models["image_encoder"]
        self.encoder = ImageEncoder(model.name, model.revision, worker_device(hardware))

    def __call__(self, unit: int) -> Receipt:
        chunk: Chunk = msgspec.json.decode(
            self.ledger.out.read(self.ledger.scratch(f"chunks/{unit}.json")), type=Chunk
        )
        counts = Counter[str]()
        rows = []
        embeddings = []
        waiting = []
        for crops, skipped in prefetch(
            partial(self._crops, is_oriented=isinstance(chunk, Captioned)),
            chunk.read(),
            self.threads,
            ahead=4 * self.threads,
        ):
            counts += skipped
            for pixels, style, texts in crops:
                rows += [{"crop": counts["crops"], "style": style, "text": text} for text in texts]
                counts.update({"crops": 1, f"{style} captions": len(texts)})
                waiting.append(pixels)
            if len(waiting) >= 256:
                embeddings.append(self.encoder.encode(waiting))
                waiting = []
        embeddings.append(self.encoder.encode(waiting))
        files = {}
        if rows:
            name = self.ledger.scratch(f"examples/{unit:06d}")
            files = self.ledger.write(
                f"{name}.npy", array_bytes(np.concatenate(embeddings).astype(np.float16))
            )
            files |= self.ledger.write(f"{name}.parquet", table_bytes(pa.Table.from_pylist(rows, SCHEMA)))
        return Receipt(files, dict(counts))

    def _crops(
        self, image: tuple[bytes, ImageRecord], is_oriented: bool
    ) -> tuple[list[Prepared], Counter[str]]:
        data, record = image
        if record.coco_id in self.excluded:
            return [], Counter(["skipped images: validation image"])
        try:
            if not is_oriented:
                record.orientation = drawn_orientation(read_header(io.BytesIO(data)), record)
                data = storable(data)
            pixels = decode_image(data, record.orientation)
        except ImageError as error:
            return [], Counter([f"skipped images: {error}"])
        crops = []
        skipped = Counter[str]()
        regions = [("scene", (0.0, 0.0, *pixels.size), record.captions)] if record.captions else []
        for style, box, captions in regions + [
            (item.names[0], item.bbox, item.captions) for item in record.objects
        ]:
            box = clip_box(box, *pixels.size)
            texts = [text for text in captions if text.strip()]
            if min(box[2:]) < 1 or not texts:
                skipped["skipped boxes: no pixels or no text"] += 1
            else:
                crop = crop_with_margin(pixels, box, self.ledger.claim.settings["margin"])
                crops.append((self.encoder.prepare(crop), style, texts))
        return crops, skipped
