"""skipped.parquet: a row for each image or object that was left out, and why."""

from collections.abc import Sequence
from typing import NamedTuple

import pyarrow as pa

from ovd_manifests.arrays import read_table, table_bytes
from ovd_manifests.checksums import FileInfo
from ovd_manifests.records import ImageRecord
from ovd_manifests.store import Store

SKIPPED = "skipped.parquet"


class Skip(NamedTuple):
    image_id: str
    object_id: str | None  # None in an image's own row
    reason: str
    name: str | None = None  # the object's name, or the image's file name


def skip_image(image: ImageRecord, reason: str) -> list[Skip]:
    """The image's row, and one for each of its objects."""
    objects = [Skip(image.id, item.id, reason, next(iter(item.names), None)) for item in image.objects]
    return [Skip(image.id, None, reason, image.file_name), *objects]


def write_skipped(store: Store, skips: Sequence[Skip]) -> FileInfo:
    columns = {
        name: pa.array([skip[at] for skip in skips], pa.string()) for at, name in enumerate(Skip._fields)
    }
    return store.write(SKIPPED, table_bytes(pa.table(columns)))


def read_skipped(store: Store) -> pa.Table:
    return read_table(store, SKIPPED)
