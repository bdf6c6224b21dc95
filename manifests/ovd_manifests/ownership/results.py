"""Files that each run of a command replaces, such as metrics, pictures and pages.

For each of them OUT/.ovdkit holds an empty file, named by a digest of its name and content. So a result that
somebody has edited is theirs, and commands that share a folder never write to the same record.
"""

import hashlib
import io
import os
import shutil
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from tempfile import SpooledTemporaryFile
from typing import BinaryIO, cast

from ovd_manifests.ownership.layout import RECORDS, Recogniser, recognise_nothing, refuse_foreign_files
from ovd_manifests.store import Store

IN_MEMORY = 8 << 20  # bytes; a larger result waits in a temporary file until it is whole


class Results:
    def __init__(self, store: Store, names: Iterable[str], released: Recogniser = recognise_nothing) -> None:
        """Refuses at once if another's file has one of these names. Writes nothing yet."""
        self.store = store
        self._released = released
        refuse_foreign_files(store, [name for name in names if self._is_foreign(name)])

    def write(self, name: str, data: bytes | memoryview) -> None:
        with self.create(name) as file:
            file.write(data)

    @contextmanager
    def create(self, name: str) -> Iterator[BinaryIO]:
        """A file that can be read back too. It takes its name when the block ends without an error."""
        with SpooledTemporaryFile(IN_MEMORY) as spool:
            file = cast(io.BufferedRandom, spool)
            yield file
            old_record = self._give_up(name)
            file.seek(0)
            record = _record_name(name, hashlib.file_digest(file, "sha256").hexdigest())
            self.store.write(record, b"")  # first, so that a killed run leaves no file without its record
            file.seek(0)
            with self.store.create(name) as target:
                shutil.copyfileobj(file, target)
        if old_record and old_record != record:
            self.store.remove(old_record)

    def owns(self, name: str) -> bool:
        """Whether there is a file of this name that ovdkit wrote, and nobody has changed."""
        return self.store.is_file(name) and not self._is_foreign(name)

    def recorded(self, names: Iterable[str]) -> list[str]:
        """Those of these names that ovdkit has written to, whether or not the files were changed since."""
        prefixes = {record.partition("-")[0] + "-" for record in self.store.names(RECORDS)}
        return [name for name in names if _record_name(name, "") in prefixes]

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
        return self._released(self.store, name) and not self.recorded([name])

    def _record_of(self, name: str) -> str:
        return _record_name(name, self.store.file_info(name).sha256)


def _record_name(name: str, checksum: str) -> str:
    return f"{RECORDS}/{hashlib.sha256(os.fsencode(name)).hexdigest()[:16]}-{checksum}"
