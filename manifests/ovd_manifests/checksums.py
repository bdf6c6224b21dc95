"""A file's size and checksums. Those of its blocks let a reader check a part of it, and far faster."""

import hashlib
import io
from collections.abc import Iterable, Iterator
from typing import BinaryIO

import msgspec
from xxhash import xxh3_64_hexdigest

BLOCK = 1 << 20
_DIGITS = 16


class FileInfo(msgspec.Struct, frozen=True, eq=False, omit_defaults=True):
    size: int
    sha256: str
    blocks: str = ""  # the XXH3-64 of each block, end to end in hexadecimal; ovdkit 0.2 stored none

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, FileInfo):
            return NotImplemented
        blocks_agree = self.blocks == other.blocks or not (self.blocks and other.blocks)
        return self.size == other.size and self.sha256 == other.sha256 and blocks_agree

    def __ne__(self, other: object) -> bool:
        return not self == other  # a struct's own would compare identities

    def __hash__(self) -> int:
        return hash(self.sha256)

    def has_block(self, number: int, block: bytes) -> bool:
        """Past the file's end, only an empty block is right."""
        expected = self.blocks[number * _DIGITS : (number + 1) * _DIGITS]
        return expected == (xxh3_64_hexdigest(block) if block else "")


def read_blocks(file: BinaryIO) -> Iterator[bytes]:
    while block := file.read(BLOCK):
        while len(block) < BLOCK and (more := file.read(BLOCK - len(block))):  # a network gives what it has
            block += more
        yield block


def blocks_info(blocks: Iterable[bytes]) -> FileInfo:
    whole = hashlib.sha256()
    sizes = []
    checksums = []
    for block in blocks:
        whole.update(block)
        sizes.append(len(block))
        checksums.append(xxh3_64_hexdigest(block))
    return FileInfo(sum(sizes), whole.hexdigest(), "".join(checksums))


def file_info(data: bytes | memoryview) -> FileInfo:
    return blocks_info(read_blocks(io.BytesIO(data)))
