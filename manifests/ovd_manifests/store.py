"""A folder on any fsspec file system, in which a file appears whole or not at all."""

import errno
import os
import posixpath
import re
import shutil
import uuid
from collections.abc import Collection, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from typing import Any, BinaryIO, NamedTuple
from urllib.parse import quote, unquote

import fsspec
from fsspec.implementations.local import LocalFileSystem

from ovd_manifests.checksums import FileInfo, blocks_info, file_info, read_blocks
from ovd_manifests.errors import UserError
from ovd_manifests.privacy import without_secrets

# A file that is being written. The form that begins with its target's name is ovdkit 0.2's.
TEMPORARY = re.compile(r"(\.ovd-|(?P<target>.+)\.)[0-9a-f]{32}\.partial")
HTTP_SILENCE = 60  # seconds without a byte, after which a request fails


class Entry(NamedTuple):
    name: str
    size: int
    is_folder: bool
    is_link: bool = False


class Store:
    """Files under a path or URL, by relative name. It pickles, and takes no locks."""

    def __init__(self, url: str | os.PathLike[str]) -> None:
        self.url = os.fspath(url)
        self.is_http = self.url.startswith(("http://", "https://"))
        self.fs, self.root = _file_system(self.url, self.is_http)
        self.is_local = isinstance(self.fs, LocalFileSystem)
        self.location: str = self.root if self.is_local else self.url.rstrip("/")  # the same from any folder

    def path(self, name: str = "") -> str:
        """The path that the file system knows."""
        if self.is_http:
            return self.address(name)
        return posixpath.join(self.root, name) if name else self.root

    def local_path(self, name: str) -> str:
        """For a library that opens the file itself."""
        return self.path(name)

    def address(self, name: str = "") -> str:
        """The path or URL as the user would type it, for another Store."""
        if not name:
            return self.url
        if self.is_http:
            folder, mark, query = self.url.partition("?")
            return posixpath.join(folder, quote(name)) + mark + query
        return posixpath.join(self.url, name)

    def show(self, name: str = "") -> str:
        """The address without its secrets, for messages."""
        return without_secrets(self.address(name))

    def exists(self, name: str = "") -> bool:
        self.fs.invalidate_cache()
        try:
            return self._http_size(name) is not None if self.is_http else self.fs.exists(self.path(name))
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
            items = self.fs.ls(path, detail=True)
        except (FileNotFoundError, NotADirectoryError):
            return []
        return sorted(
            self._entry(folder, item) for item in items if item["name"].rstrip("/") != path.rstrip("/")
        )

    def sizes(self, folder: str = "") -> dict[str, int]:
        """The size of each finished file directly in a folder, by its name in the store."""
        files = (entry for entry in self.entries(folder) if not entry.is_folder)
        return {posixpath.join(folder, f.name): f.size for f in files if not TEMPORARY.fullmatch(f.name)}

    def sizes_of(self, names: Collection[str]) -> dict[str, int]:
        """The sizes of those of these files that are there. A web server need not list its folders."""
        if self.is_http:
            with ThreadPoolExecutor(16) as pool:
                found = zip(names, pool.map(self._http_size, names), strict=True)
                return {name: size for name, size in found if size is not None}
        sizes: dict[str, int] = {}
        for folder in {posixpath.dirname(name) for name in names}:
            sizes |= self.sizes(folder)
        return {name: sizes[name] for name in names if name in sizes}

    def open(self, name: str) -> BinaryIO:
        return self.fs.open(self.path(name), "rb")

    def stream(self, name: str) -> BinaryIO:
        """For reading from the start onwards, which any web server allows. A read may be short."""
        return self.fs.open(self.path(name), "rb", **({"block_size": 0} if self.is_http else {}))

    def read(self, name: str) -> bytes:
        return self.fs.cat_file(self.path(name))

    def file_info(self, name: str) -> FileInfo:
        with self.stream(name) as file:
            return blocks_info(read_blocks(file))

    @contextmanager
    def create(self, name: str, replace: bool = True) -> Iterator[BinaryIO]:
        """Write a file that takes its name only when the block ends without an error.

        Without `replace`, a file that has that name by then stays, and this one is dropped.
        """
        if self.is_http:
            raise UserError(f"cannot write to {self.show()}: use a folder or object storage")
        folder = posixpath.dirname(self.path(name))
        temporary = posixpath.join(folder, f".ovd-{uuid.uuid4().hex}.partial")
        try:
            if not self.fs.async_impl:  # object stores have no folders: this would try to create the bucket
                self.fs.makedirs(folder, exist_ok=True)
            with self.fs.open(temporary, "wb") as file:
                yield file
                if self.is_local:
                    file.flush()
                    os.fsync(file.fileno())
            if replace or not self.exists(name):
                self._rename(temporary, self.path(name))
        except OSError as error:
            if error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
                raise UserError(
                    f"cannot write {self.show(name)}: {error.strerror}; make room and rerun"
                ) from None
            if self.fs.async_impl and isinstance(error, FileNotFoundError | PermissionError):
                raise UserError(f"cannot write {self.show(name)}: {error}") from None
            raise
        finally:
            with suppress(OSError):
                self.fs.rm_file(temporary)

    def write(self, name: str, data: bytes | memoryview) -> FileInfo:
        with self.create(name) as file:
            file.write(data)
        return file_info(data)

    def remove(self, name: str) -> None:
        """Remove a file, if it is there."""
        with suppress(FileNotFoundError):
            self.fs.rm_file(self.path(name))

    def remove_folder(self, name: str) -> None:
        """Remove a folder with all that is in it. A twin run may be doing the same."""
        if self.is_local:
            shutil.rmtree(self.path(name), ignore_errors=True)
            return
        self.fs.invalidate_cache()
        with ThreadPoolExecutor(16) as pool, suppress(FileNotFoundError):
            list(pool.map(self.fs.rm_file, self.fs.find(self.path(name))))  # `rm` reads [ and * as patterns

    def remove_if_empty(self, folder: str) -> None:
        if self.is_local:  # object storage has no empty folders
            with suppress(OSError):
                self.fs.rmdir(self.path(folder))

    def _rename(self, source: str, target: str) -> None:
        """On object storage `mv` is a copy too, and reads [ and * as patterns. The source may remain."""
        if self.fs.async_impl:
            self.fs.cp_file(source, target)
        else:
            self.fs.mv(source, target)

    def _entry(self, folder: str, item: dict[str, Any]) -> Entry:
        name = posixpath.basename(item["name"].rstrip("/"))
        is_folder = item["type"] == "directory"
        if not self.is_http:
            return Entry(name, item["size"], is_folder)
        size = None if is_folder else self._http_size(posixpath.join(folder, unquote(name)))
        return Entry(unquote(name), size or 0, is_folder)  # a web page's links carry no sizes

    def _http_size(self, name: str) -> int | None:
        """None if there is no such file. fsspec would say the same of a refusal or of a dead server."""
        try:
            return self.fs.size(self.path(name)) or 0
        except FileNotFoundError as error:
            cause = error.__cause__
            if cause is None or isinstance(cause, FileNotFoundError) or getattr(cause, "status", 0) == 404:
                return None
            raise OSError(without_secrets(str(cause))) from None


def _file_system(url: str, is_http: bool) -> tuple[Any, str]:
    if "://" not in url:  # a plain path is never parsed: it may contain "::" or "*"
        return LocalFileSystem(), LocalFileSystem._strip_protocol(url)
    if is_http:
        from aiohttp import ClientTimeout

        # By default a request is given five minutes in all, and a shard may be read more slowly than that.
        timeout = ClientTimeout(sock_connect=HTTP_SILENCE, sock_read=HTTP_SILENCE)
        own = fsspec.config.conf.get("http", {}).get("client_kwargs", {})
        return fsspec.filesystem("http", client_kwargs=own | {"timeout": timeout}), without_secrets(url)
    if re.match(r"(s3a?|gs|gcs)://[^/]*:", url):
        raise UserError(f"cannot open {url}: its credentials belong in the environment, not in the address")
    try:
        return fsspec.url_to_fs(url)
    except (ImportError, ValueError) as error:  # fsspec names the package to install
        raise UserError(f"cannot open {url}: {error}") from None


def _local_entry(item: os.DirEntry[str]) -> Entry | None:
    try:
        return Entry(item.name, item.stat().st_size, item.is_dir(), item.is_symlink())
    except FileNotFoundError:  # a broken link, or a file that another process has just renamed
        return None
