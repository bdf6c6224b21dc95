"""Reading a finished output so that no changed byte gets through."""

import io
import os
from collections.abc import Generator, Mapping
from itertools import chain
from typing import TYPE_CHECKING, BinaryIO

from ovd_manifests.checksums import FileInfo, read_blocks
from ovd_manifests.errors import UserError
from ovd_manifests.store import Store

if TYPE_CHECKING:
    from _typeshed import WriteableBuffer

_BUFFER = 1 << 16
_learnt: dict[str, FileInfo] = {}  # by SHA-256: the block checksums of files whose manifest has none


class CheckedStore(Store):
    """Checks each block of the manifest's files before it hands any of it over. It reads only forwards."""

    def __init__(self, url: str | os.PathLike[str], files: Mapping[str, FileInfo]) -> None:
        super().__init__(url)
        self.files = files

    def open(self, name: str) -> BinaryIO:
        if name not in self.files:
            return super().open(name)
        return io.BufferedReader(_BlockReader(self._checked_blocks(name)), _BUFFER)

    def read(self, name: str) -> bytes:
        return b"".join(self._checked_blocks(name)) if name in self.files else super().read(name)

    def local_path(self, name: str) -> str:
        if name in self.files:
            for _ in self._checked_blocks(name):
                pass
        return super().local_path(name)

    def _checked_blocks(self, name: str) -> Generator[bytes, None, None]:
        info = self._with_blocks(name)
        with self.stream(name) as file:
            for number, block in enumerate(chain(read_blocks(file), [b""])):
                if not info.has_block(number, block):
                    raise self._damaged(name)
                yield block

    def _with_blocks(self, name: str) -> FileInfo:
        """A file that has only a SHA-256 is read whole, once in each process, before any of it is used."""
        info = self.files[name]
        if info.blocks:
            return info
        if info.sha256 not in _learnt:
            found = self.file_info(name)
            if found != info:
                raise self._damaged(name)
            _learnt[info.sha256] = found
        return _learnt[info.sha256]

    def _damaged(self, name: str) -> UserError:
        return UserError(
            f"{self.show(name)} is truncated or damaged: it does not match its checksum. "
            "Copy it again, or rerun the command that made it"
        )


class _BlockReader(io.RawIOBase):
    def __init__(self, blocks: Generator[bytes, None, None]) -> None:
        self._blocks = blocks
        self._rest = memoryview(b"")

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: "WriteableBuffer") -> int:
        target = memoryview(buffer)
        self._rest = self._rest or memoryview(next(self._blocks, b""))
        count = min(len(target), len(self._rest))
        target[:count] = self._rest[:count]
        self._rest = self._rest[count:]
        return count

    def close(self) -> None:
        self._blocks.close()
        super().close()
