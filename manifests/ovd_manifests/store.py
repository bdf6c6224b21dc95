"""A folder on any fsspec file system, in which a file appears whole or not at all."""

import errno
import hashlib
import os
import posixpath
import re
import shutil
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import BinaryIO, NamedTuple

import fsspec
import msgspec
from fsspec.implementations.local import LocalFileSystem

from ovd_manifests.errors import UserError

# A file that is being written. The form that begins with its target's name is ovdkit 0.2's.
TEMPORARY = re.compile(r"(\.ovd-|(?P<target>.+)\.)[0-9a-f]{32}\.partial")


class FileInfo(msgspec.Struct, frozen=True):
    size: int
    sha256: str


class Entry(NamedTuple):
    name: str
    size: int
    is_folder: bool
    is_link: bool = False


def _local_entry(item: os.DirEntry[str]) -> Entry | None:
    try:
        return Entry(item.name, item.stat().st_size, item.is_dir(), item.is_symlink())
    except FileNotFoundError:  # a broken link, or a file that another process has just renamed
        return None


def describe(data: bytes | memoryview) -> FileInfo:
    return FileInfo(len(data), hashlib.sha256(data).hexdigest())


class Store:
    """Files under a path or URL, by relative name. It pickles, and takes no locks."""

    def __init__(self, url: str | os.PathLike[str]) -> None:
        self.url = os.fspath(url)
        if "://" in self.url:
            try:
                self.fs, self.root = fsspec.url_to_fs(self.url)
            except (ImportError, ValueError) as error:  # fsspec names the package to install
                raise UserError(f"cannot open {self.url}: {error}") from None
        else:  # a plain path is never parsed: it may contain "::" or "*"
            self.fs, self.root = LocalFileSystem(), LocalFileSystem._strip_protocol(self.url)
        self.is_local = isinstance(self.fs, LocalFileSystem)
        self.location: str = self.root if self.is_local else self.url.rstrip("/")  # the same from any folder

    def path(self, name: str = "") -> str:
        """The path that the file system knows."""
        return posixpath.join(self.root, name) if name else self.root

    def show(self, name: str = "") -> str:
        """The path as the user would type it, for messages."""
        return posixpath.join(self.url, name) if name else self.url

    def exists(self, name: str = "") -> bool:
        self.fs.invalidate_cache()
        try:
            return self.fs.exists(self.path(name))
        except Exception as error:  # every command's first call; each remote client has errors of its own
            raise UserError(f"cannot reach {self.show(name)}: {error}") from None

    def is_file(self, name: str = "") -> bool:
        return self.fs.isfile(self.path(name))

    def names(self, folder: str = "") -> list[str]:
        """Everything directly in a folder, broken links too, by its name in the store."""
        if not self.is_local:
            return [posixpath.join(folder, entry.name) for entry in self.entries(folder)]
        try:
            return sorted(posixpath.join(folder, item.name) for item in os.scandir(self.path(folder)))
        except (FileNotFoundError, NotADirectoryError):
            return []

    def entries(self, folder: str = "") -> list[Entry]:
        """What is directly in a folder, sorted, with links followed; nothing if there is no such folder."""
        path = self.path(folder)
        try:
            if self.is_local:
                return sorted(entry for item in os.scandir(path) if (entry := _local_entry(item)))
            self.fs.invalidate_cache(path)
            return sorted(
                Entry(posixpath.basename(item["name"].rstrip("/")), item["size"], item["type"] == "directory")
                for item in self.fs.ls(path, detail=True)
                if item["name"].rstrip("/") != path.rstrip("/")
            )
        except (FileNotFoundError, NotADirectoryError):
            return []

    def sizes(self, folder: str = "") -> dict[str, int]:
        """The size of each finished file directly in a folder, by its name in the store."""
        files = (entry for entry in self.entries(folder) if not entry.is_folder)
        return {posixpath.join(folder, f.name): f.size for f in files if not TEMPORARY.fullmatch(f.name)}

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
    def create(self, name: str, replace: bool = True) -> Iterator[BinaryIO]:
        """Write a file that takes its name only when the block ends without an error.

        Without `replace`, a file that has that name by then stays, and this one is dropped.
        """
        final = self.path(name)
        partial = posixpath.join(posixpath.dirname(final), f".ovd-{uuid.uuid4().hex}.partial")
        self.fs.makedirs(posixpath.dirname(final), exist_ok=True)
        try:
            with self.fs.open(partial, "wb") as file:
                yield file
                if self.is_local:
                    file.flush()
                    os.fsync(file.fileno())
            if replace or not self.exists(name):
                self.fs.mv(partial, final)
        except OSError as error:
            if error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
                raise UserError(
                    f"cannot write {self.show(name)}: {error.strerror}; make room and rerun"
                ) from None
            raise
        finally:
            with suppress(FileNotFoundError):
                self.fs.rm_file(partial)

    def write(self, name: str, data: bytes | memoryview) -> FileInfo:
        with self.create(name) as file:
            file.write(data)
        return describe(data)

    def remove(self, name: str) -> None:
        """Remove a file, if it is there."""
        with suppress(FileNotFoundError):
            self.fs.rm_file(self.path(name))

    def remove_folder(self, name: str) -> None:
        """Remove a folder with all that is in it. A twin run may be doing the same."""
        if self.is_local:
            shutil.rmtree(self.path(name), ignore_errors=True)
        else:
            with suppress(FileNotFoundError):
                self.fs.rm(self.path(name), recursive=True)

    def remove_if_empty(self, folder: str) -> None:
        if self.is_local:  # object storage has no empty folders
            with suppress(OSError):
                self.fs.rmdir(self.path(folder))
