"""Parquet tables and NumPy arrays as bytes, with nothing pickled."""

import io

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from ovd_manifests.errors import UserError
from ovd_manifests.store import Store


def array_bytes(array: np.ndarray) -> bytes:
    buffer = io.BytesIO()
    np.save(buffer, array, allow_pickle=False)
    return buffer.getvalue()


def parse_array(data: bytes) -> np.ndarray:
    return np.load(io.BytesIO(data), allow_pickle=False)


def read_array(store: Store, name: str) -> np.ndarray:
    """A stored array, read-only. A local one is mapped, so that processes share its memory."""
    try:
        return np.load(store.path(name), mmap_mode="r") if store.is_local else parse_array(store.read(name))
    except (ValueError, EOFError) as error:
        raise UserError(f"{store.show(name)} is damaged: {error}") from None


def table_bytes(table: pa.Table, row_group_size: int | None = None) -> bytes:
    buffer = io.BytesIO()
    pq.write_table(table, buffer, compression="zstd", row_group_size=row_group_size)
    return buffer.getvalue()


def read_table(store: Store, name: str) -> pa.Table:
    try:
        return pq.ParquetFile(pa.BufferReader(store.read(name))).read()
    except pa.ArrowInvalid as error:
        raise UserError(f"{store.show(name)} is damaged: {error}") from None
