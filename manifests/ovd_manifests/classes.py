"""classes.parquet, and the arrays of prompt embeddings beside it, all with a row for each class."""

from collections.abc import Sequence
from typing import Literal

import msgspec
import pyarrow as pa

from ovd_manifests.arrays import read_table, table_bytes
from ovd_manifests.checksums import FileInfo
from ovd_manifests.store import Store

CLASSES = "classes.parquet"
PROMPTS = "prompts.npy"  # float16 [classes, 7, width]: a unit vector for each of the seven best templates
MEAN_PROMPTS = "prompts-mean80.npy"  # float16 [classes, width]: the unit mean of the 80 templates, on request

_SCHEMA = pa.schema(
    {
        "id": pa.string(),
        "name": pa.string(),
        "source_name": pa.string(),
        "object_count": pa.int64(),
        "image_count": pa.int64(),
        "novel": pa.bool_(),
        "frequency": pa.string(),
    }
)


class ClassRecord(msgspec.Struct, gc=False):
    id: str  # the source's
    name: str  # the phrase that captions and prompts use
    source_name: str  # as the source spells it
    object_count: int = 0  # in these shards
    image_count: int = 0
    novel: bool = False
    frequency: Literal["r", "c", "f"] | None = None  # LVIS: rare, common or frequent


def write_classes(store: Store, classes: Sequence[ClassRecord]) -> FileInfo:
    return store.write(CLASSES, table_bytes(pa.Table.from_pylist(msgspec.to_builtins(classes), _SCHEMA)))


def read_classes(store: Store) -> list[ClassRecord]:
    return msgspec.convert(read_table(store, CLASSES).to_pylist(), list[ClassRecord])
