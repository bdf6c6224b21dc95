"""The plan as a file in the work folder, of which each worker reads only what its unit needs."""

from bisect import bisect_right
from collections.abc import Iterator
from dataclasses import dataclass

import msgspec
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from ovd_manifests.records import ImageRecord
from ovd_manifests.store import Store
from ovd_pipeline.datasets.image_files import ImageFile
from ovd_pipeline.datasets.plan import Plan, PlannedImage

ROW_GROUP = 256  # images; a worker reads only the groups that its unit touches
_SCHEMA = pa.schema({"record": pa.binary(), "folder": pa.int32(), "name": pa.string(), "size": pa.int64()})
_RECORD = msgspec.json.Decoder(ImageRecord)


def write_images(plan: Plan, store: Store, name: str) -> None:
    with (
        store.create(name) as file,
        pq.ParquetWriter(file, _SCHEMA, compression="zstd", write_statistics=False) as writer,
    ):
        for start in range(0, len(plan.files), ROW_GROUP):
            rows = slice(start, start + ROW_GROUP)
            writer.write_table(pa.table([plan.records[rows], *zip(*plan.files[rows], strict=True)], _SCHEMA))


@dataclass
class StoredImages:
    """A worker's view of the plan."""

    store: Store
    name: str
    first_objects: np.ndarray

    def read(self, start: int, stop: int) -> Iterator[PlannedImage]:
        with self.store.open(self.name) as file:
            table = pq.ParquetFile(file)
            for group in range(start // ROW_GROUP, (stop - 1) // ROW_GROUP + 1):
                first = max(start, group * ROW_GROUP)
                rows = table.read_row_group(group).slice(first % ROW_GROUP, stop - first).to_pylist()
                for number, row in enumerate(rows, first):
                    yield PlannedImage(number, _RECORD.decode(row.pop("record")), ImageFile(**row))

    def holding(self, start: int, stop: int) -> tuple[int, int]:
        """The range of images that a range of objects lies in."""
        return bisect_right(self.first_objects, start) - 1, bisect_right(self.first_objects, stop - 1)
