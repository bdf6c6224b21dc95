"""Unpacking zip and tar files: only plain files, only below the folder, and never over another file."""

import hashlib
import shutil
import stat
import tarfile
import zipfile
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path, PurePosixPath
from typing import IO, BinaryIO, NamedTuple

from filelock import FileLock
from tqdm import tqdm

from ovd_manifests.errors import UserError
from ovd_manifests.forecast import in_bytes, nearest_folder
from ovd_manifests.privacy import cache_folder
from ovd_manifests.store import Store

MAX_MEMBERS = 5_000_000
MAX_GROWTH = 100  # times the archive's size, for one that unpacks to over a gigabyte
_UNFINISHED = ".ovd-unpacking"


class DamagedArchive(UserError):
    """Its bytes are at fault, so that another copy may do."""


class Member(NamedTuple):
    name: str
    size: int
    open: Callable[[], IO[bytes] | None]


def is_archive(path: str) -> bool:
    return path.lower().partition("?")[0].endswith((".zip", ".tar.gz", ".tgz"))


def unpacked_export(path: str) -> str:
    """The folder in the cache that holds an archive's files. The same archive is unpacked only once."""
    store = Store(path)
    folder = cache_folder() / "unpacked" / store.file_info("").sha256[:16]
    folder.mkdir(parents=True, exist_ok=True)
    with FileLock(f"{folder}.lock"), store.open("") as file:
        unpack(file, folder, store.show())
    return str(folder)


def unpack(file: BinaryIO, folder: Path, where: str) -> None:
    """Write the files that are not there yet, each whole or not at all."""
    with _members(file, where) as members:
        targets = {folder / member.name: member for member in members}
        for target, member in targets.items():
            if (target.exists() or target.is_symlink()) and not _is_as_large(target, member):
                raise UserError(f"{target} is there already, and is not the file in {where}: move it away")
        absent = {target: member for target, member in targets.items() if not target.exists()}
        require_space(folder, sum(member.size for member in absent.values()), f"unpacking {where}")
        for target, member in tqdm(absent.items(), "unpacking", unit=" files", delay=2, leave=False):
            target.parent.mkdir(parents=True, exist_ok=True)
            unfinished = target.with_name(_UNFINISHED + hashlib.sha256(where.encode()).hexdigest()[:8])
            source = member.open()
            assert source is not None
            with source, unfinished.open("wb") as output:
                shutil.copyfileobj(source, output)
            unfinished.rename(target)


def require_space(folder: Path, size: int, purpose: str) -> None:
    free = shutil.disk_usage(nearest_folder(folder)).free
    if size > free:
        raise UserError(f"{purpose} needs {in_bytes(size)} in {folder}, where {in_bytes(free)} are free")


def _is_as_large(target: Path, member: Member) -> bool:
    return target.is_file() and target.stat().st_size == member.size


@contextmanager
def _members(file: BinaryIO, where: str) -> Iterator[list[Member]]:
    size = file.seek(0, 2)
    file.seek(0)
    is_zip = file.read(2) == b"PK"
    file.seek(0)
    try:
        if is_zip:
            with zipfile.ZipFile(file, metadata_encoding="utf-8") as archive:
                yield _checked(_zip_members(archive, where), size, where)
        else:
            with tarfile.open(fileobj=file) as tar:
                yield _checked(_tar_members(tar, where), size, where)
    except UnicodeDecodeError:
        raise UserError(f"the file names in the archive {where} are not UTF-8: unpack it yourself") from None
    except (zipfile.BadZipFile, tarfile.TarError, zlib.error, EOFError, RuntimeError) as error:
        problem = str(error).partition("\n")[0].rstrip(":")
        raise DamagedArchive(f"the archive {where} is damaged, cut short or encrypted: {problem}") from None


def _zip_members(archive: zipfile.ZipFile, where: str) -> Iterator[Member]:
    for info in archive.infolist():
        if stat.S_ISLNK(info.external_attr >> 16):
            raise UserError(f"the archive {where} holds the link '{info.filename}': unpack it yourself")
        if not info.filename.endswith(("/", "\\")):
            yield Member(info.filename, info.file_size, partial(archive.open, info))


def _tar_members(tar: tarfile.TarFile, where: str) -> Iterator[Member]:
    for info in tar:
        if info.isfile():
            yield Member(info.name, info.size, partial(tar.extractfile, info))
        elif not info.isdir():
            raise UserError(f"the archive {where} holds '{info.name}', no plain file: unpack it yourself")


def _checked(members: Iterator[Member], archive_size: int, where: str) -> list[Member]:
    checked = []
    total = 0
    for member in members:
        path = PurePosixPath(member.name.replace("\\", "/"))
        if path.is_absolute() or ".." in path.parts or not path.parts:
            raise UserError(f"the archive {where} holds '{member.name}', which would land outside its folder")
        checked.append(member._replace(name=str(path)))
        total += member.size
        if total > max(MAX_GROWTH * archive_size, 10**9) or len(checked) > MAX_MEMBERS:
            raise UserError(
                f"the archive {where} unpacks to over {MAX_GROWTH} times its size, or to over "
                f"{MAX_MEMBERS:,} files, which are the limits"
            )
    return checked
