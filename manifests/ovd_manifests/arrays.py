"""Parquet tables and NumPy arrays as bytes, with nothing pickled."""

import io
from collections.abc import Sequence

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from ovd_manifests.checksums import FileInfo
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
        return (
            np.load(store.local_path(name), mmap_mode="r")
            if store.is_local
            else parse_array(store.read(name))
        )
    except (ValueError, EOFError) as error:
        raise UserError(f"{store.show(name)} is damaged: {error}") from None


def join_arrays(store: Store, parts: Sequence[str], name: str, rows: int) -> FileInfo:
    """Store the parts' rows as one array, holding one part in memory at a time."""
    with store.create(name) as file:
        for index, part in enumerate(parts):
            array = parse_array(store.read(part))
            if index == 0:
                header = {"descr": array.dtype.str, "fortran_order": False, "shape": (rows, *array.shape[1:])}
                np.lib.format.write_array_header_1_0(file, header)
            file.write(array.tobytes())
    return store.file_info(name)


def table_bytes(table: pa.Table) -> bytes:
    buffer = io.BytesIO()
    pq.write_table(table, buffer, compression="zstd")
    return buffer.getvalue()


def read_table(store: Store, name: str) -> pa.Table:
    try:
        return pq.ParquetFile(pa.BufferReader(store.read(name))).read()
    except pa.ArrowInvalid as error:
        raise UserError(f"{store.show(name)} is damaged: {error}") from None
