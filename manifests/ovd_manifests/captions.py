"""captions/*.parquet: a row for each captioned object, in a file for each unit of work."""

from collections.abc import Sequence

import msgspec
import pyarrow as pa

from ovd_manifests.arrays import read_table, table_bytes
from ovd_manifests.records import Box
from ovd_manifests.store import Store

CAPTIONS = "captions"

_SCHEMA = pa.schema(
    {
        "image_id": pa.string(),
        "object_id": pa.string(),
        "name": pa.string(),
        "bbox": pa.list_(pa.float64()),
        "captions": pa.list_(pa.string()),
        "image_sha256": pa.string(),
        "descriptions": pa.list_(pa.string()),
        "negatives": pa.list_(pa.string()),
    }
)


class CaptionRow(msgspec.Struct, gc=False):
    image_id: str
    object_id: str
    name: str
    bbox: Box
    captions: list[str]
    image_sha256: str  # of the file that was cropped
    descriptions: list[str] = []  # files from before there were descriptions lack these two columns
    negatives: list[str] = []


def captions_name(number: int) -> str:
    return f"{CAPTIONS}/{number:06d}.parquet"


def captions_bytes(rows: Sequence[CaptionRow]) -> bytes:
    return table_bytes(pa.Table.from_pylist(msgspec.to_builtins(rows), _SCHEMA))


def read_captions(store: Store, name: str) -> list[CaptionRow]:
    return msgspec.convert(read_table(store, name).to_pylist(), list[CaptionRow])
