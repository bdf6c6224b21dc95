"""img2dataset's webdataset output: tar files of images and captions, each with a parquet table beside it.

Captions come from the tables, so that planning opens no tar file. A tar file without one is read instead.
"""

import posixpath
import tarfile
import threading
from collections.abc import Callable, Iterator
from functools import lru_cache, partial
from typing import NamedTuple

import msgspec

from ovd_manifests.arrays import read_table
from ovd_manifests.errors import UserError
from ovd_manifests.images import ImageError, is_image_name
from ovd_manifests.records import ImageRecord
from ovd_manifests.store import Store
from ovd_pipeline.datasets.image_files import MISSING, ImageFile
from ovd_pipeline.datasets.source import Source

NOT_DOWNLOADED = "download failed"

Places = dict[str, tuple[int, int]]  # where each image starts and ends in its tar file, by its key


class Download(NamedTuple):
    key: str
    caption: str
    succeeded: bool


class Archive(NamedTuple):
    name: str
    size: int
    table: str | None


def list_archives(store: Store) -> list[Archive]:
    sizes = {name: size for name, size in store.sizes().items() if not name.startswith(".")}
    tables = {f"{name.removesuffix('.parquet')}.tar": name for name in sizes if name.endswith(".parquet")}
    for name in sorted(tables.keys() - sizes.keys()):
        if name.removesuffix(".tar").isdigit():
            raise UserError(f"{store.show(name)} is missing, though {tables[name]} lists its images")
    archives = [
        Archive(name, size, tables.get(name)) for name, size in sizes.items() if name.endswith(".tar")
    ]
    if not archives:
        raise UserError(
            f"{store.show()} holds no .tar files: run img2dataset with --output_format webdataset"
        )
    return archives


def read_downloads(store: Store, archive: Archive) -> list[Download]:
    downloads = _from_table(store, archive.table) if archive.table else _from_tar(store, archive.name)
    return [each._replace(caption=" ".join(each.caption.split())) for each in downloads]


def _from_table(store: Store, name: str) -> list[Download]:
    table = read_table(store, name)
    needed = ["key", "caption", "status"]
    if lacking := [column for column in needed if column not in table.column_names]:
        raise UserError(
            f"{store.show(name)} has no '{lacking[0]}' column: run img2dataset with --caption_col"
        )
    rows = zip(*table.select(needed).to_pydict().values(), strict=True)
    return [Download(str(key), caption or "", status == "success") for key, caption, status in rows]


def _from_tar(store: Store, name: str) -> list[Download]:
    captions: dict[str, str] = {}
    with_image = set()
    for key, member, tar in _members(store, name):
        captions.setdefault(key, "")
        if is_image_name(member.name):
            with_image.add(key)
        elif member.name.endswith(".txt") and (file := tar.extractfile(member)):
            try:
                captions[key] = file.read().decode("utf-8-sig")
            except (UnicodeDecodeError, tarfile.TarError) as error:
                raise UserError(f"cannot read {member.name} in {store.show(name)}: {error}") from None
    return [Download(key, caption, key in with_image) for key, caption in captions.items()]


def _members(store: Store, name: str) -> Iterator[tuple[str, tarfile.TarInfo, tarfile.TarFile]]:
    """Each file with its sample's key, which ends at the first dot of its name."""
    try:
        with store.open(name) as file, tarfile.open(fileobj=file, mode="r:") as tar:
            for member in filter(tarfile.TarInfo.isfile, tar):
                folder, base = posixpath.split(posixpath.normpath(member.name))
                yield posixpath.join(folder, base.partition(".")[0]), member, tar
    except tarfile.TarError as error:
        raise UserError(f"{store.show(name)} is truncated or is not a tar file: {error}") from None


def read_img2dataset(folder: str) -> Source:
    store = Store(folder)
    files: dict[str, ImageFile] = {}  # of the archive that is being read, by key

    def images() -> Iterator[ImageRecord]:
        for archive in list_archives(store):
            downloads = read_downloads(store, archive)
            keys = [each.key for each in downloads if each.succeeded]
            files.clear()
            files.update(dict.fromkeys(keys, ImageFile(0, archive.name, archive.size // max(1, len(keys)))))
            for key, caption, _ in downloads:
                yield ImageRecord(
                    key, f"{archive.name}/{key}", 0, 0, [], captions=[caption] if caption else []
                )

    return Source(images(), [], find_file=lambda image: files.get(image.id, NOT_DOWNLOADED))


def find_images(store: Store, archive: str) -> Places:
    """On object storage this downloads the whole tar file."""
    return {
        key: (member.offset_data, member.offset_data + member.size)
        for key, member, _ in _members(store, archive)
        if is_image_name(member.name)
    }


def places_bytes(places: Places) -> bytes:
    return msgspec.json.encode(places)


def parse_places(data: bytes) -> Places:
    return msgspec.json.decode(data, type=Places)


class ArchiveReader:
    """A worker's view: an image's bytes by its key, read in place. Threads may share it."""

    def __init__(self, store: Store, places_in: Callable[[str], Places] | None = None) -> None:
        """`places_in` gives what `find_images` has already found for an archive."""
        self.store = store
        self._lock = threading.Lock()
        self._places_in = lru_cache(maxsize=2)(places_in or partial(find_images, store))

    def read(self, archive: str, key: str) -> bytes:
        with self._lock:
            place = self._places_in(archive).get(key)
        if place is None:
            raise ImageError(MISSING)
        return self.store.fs.cat_file(self.store.path(archive), start=place[0], end=place[1])
