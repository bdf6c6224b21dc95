"""A folder on any fsspec file system, in which a file appears whole or not at all."""

import hashlib
import os
import posixpath
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import BinaryIO

import fsspec
import msgspec
from fsspec.implementations.local import LocalFileSystem

PARTIAL = ".partial"


class FileInfo(msgspec.Struct, frozen=True):
    size: int
    sha256: str


def describe(data: bytes) -> FileInfo:
    return FileInfo(len(data), hashlib.sha256(data).hexdigest())


class Store:
    """Files under a path or URL, by relative name. It pickles, and takes no locks."""

    def __init__(self, url: str | os.PathLike[str]) -> None:
        self.url = os.fspath(url)
        if "://" in self.url:
            self.fs, self.root = fsspec.url_to_fs(self.url)
        else:  # a plain path is never parsed: it may contain "::" or "*"
            self.fs, self.root = LocalFileSystem(), LocalFileSystem._strip_protocol(self.url)
        self.is_local = isinstance(self.fs, LocalFileSystem)

    def path(self, name: str = "") -> str:
        """The path that the file system knows."""
        return posixpath.join(self.root, name) if name else self.root

    def show(self, name: str = "") -> str:
        """The path as the user would type it, for messages."""
        return posixpath.join(self.url, name) if name else self.url

    def exists(self, name: str = "") -> bool:
        return self.fs.exists(self.path(name))

    def sizes(self, folder: str = "") -> dict[str, int]:
        """The size of each finished file directly in a folder, by name; nothing if there is no folder."""
        self.fs.invalidate_cache()
        try:
            entries = self.fs.ls(self.path(folder), detail=True)
        except (FileNotFoundError, NotADirectoryError):
            return {}
        files = {posixpath.basename(e["name"]): e["size"] for e in entries if e["type"] == "file"}
        return {posixpath.join(folder, n): files[n] for n in sorted(files) if not n.endswith(PARTIAL)}

    def open(self, name: str) -> BinaryIO:
        return self.fs.open(self.path(name), "rb")

    def read(self, name: str) -> bytes:
        return self.fs.cat_file(self.path(name))

    def describe(self, name: str) -> FileInfo:
        digest, size = hashlib.sha256(), 0
        with self.open(name) as file:
            while block := file.read(1 << 22):
                digest.update(block)
                size += len(block)
        return FileInfo(size, digest.hexdigest())

    @contextmanager
    def create(self, name: str) -> Iterator[BinaryIO]:
        """Write a file that takes its name only when the block ends without an error."""
        final = self.path(name)
        partial = f"{final}.{uuid.uuid4().hex}{PARTIAL}"
        self.fs.makedirs(posixpath.dirname(final), exist_ok=True)
        try:
            with self.fs.open(partial, "wb") as file:
                yield file
                if self.is_local:
                    file.flush()
                    os.fsync(file.fileno())
            self.fs.mv(partial, final)
        finally:
            with suppress(FileNotFoundError):
                self.fs.rm_file(partial)

    def write(self, name: str, data: bytes) -> FileInfo:
        with self.create(name) as file:
            file.write(data)
        return describe(data)

    def remove(self, name: str) -> None:
        """Remove a file or a folder with all that is in it, if it is there."""
        with suppress(FileNotFoundError):
            self.fs.rm(self.path(name), recursive=True)

    def remove_partial_files(self) -> None:
        """Remove what killed writers left behind."""
        for path in self.fs.find(self.root):
            if path.endswith(PARTIAL):
                with suppress(FileNotFoundError):
                    self.fs.rm_file(path)
