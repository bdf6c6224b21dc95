"""Files that each run of a command replaces, such as metrics, pictures and pages.

For each of them OUT/.ovdkit holds an empty file, named by a digest of its name and content. So a result that
somebody has edited is theirs, and commands that share a folder never write to the same record.
"""

import hashlib
import io
import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import BinaryIO

from ovd_manifests.checksums import file_info
from ovd_manifests.ownership.layout import RECORDS, Recogniser, recognise_nothing, refuse_foreign_files
from ovd_manifests.store import Store


class Results:
    def __init__(self, store: Store, names: Iterable[str], released: Recogniser = recognise_nothing) -> None:
        """Refuses at once if another's file has one of these names. Writes nothing yet."""
        self.store = store
        self._released = released
        refuse_foreign_files(store, [name for name in names if self._is_foreign(name)])

    def write(self, name: str, data: bytes | memoryview) -> None:
        old_record = self._give_up(name)
        record = _record_name(name, file_info(data).sha256)
        self.store.write(record, b"")  # first, so that a killed run leaves no file without its record
        self.store.write(name, data)
        if old_record and old_record != record:
            self.store.remove(old_record)

    @contextmanager
    def create(self, name: str) -> Iterator[BinaryIO]:
        buffer = io.BytesIO()
        yield buffer
        self.write(name, buffer.getbuffer())

    def remove(self, name: str) -> None:
        """Remove an earlier result, if there is one."""
        if record := self._give_up(name):
            self.store.remove(name)
            self.store.remove(record)

    def _give_up(self, name: str) -> str | None:
        """The record of the file that now has this name, which must be ovdkit's."""
        refuse_foreign_files(self.store, [name] if self._is_foreign(name) else [])
        return self._record_of(name) if self.store.exists(name) else None

    def _is_foreign(self, name: str) -> bool:
        store = self.store
        if store.is_local and os.path.islink(store.path(name)):  # noqa: PTH114
            return True
        if not store.exists(name):
            return False
        if not store.is_file(name):
            return True
        return not (store.exists(self._record_of(name)) or self._is_released(name))

    def _is_released(self, name: str) -> bool:
        """A file that has a record under other content was edited since, whatever it looks like."""
        prefix = _record_name(name, "")
        has_record = any(record.startswith(prefix) for record in self.store.names(RECORDS))
        return not has_record and self._released(self.store, name)

    def _record_of(self, name: str) -> str:
        return _record_name(name, self.store.file_info(name).sha256)


def _record_name(name: str, checksum: str) -> str:
    return f"{RECORDS}/{hashlib.sha256(os.fsencode(name)).hexdigest()[:16]}-{checksum}"
