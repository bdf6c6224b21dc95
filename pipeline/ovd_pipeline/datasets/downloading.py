"""Fetching and unpacking what datasets lack, one archive at a time.

An archive waits in a hidden folder beside its files, and is removed once they are all unpacked.
So a run that was stopped at any point is finished by the next.
"""

import posixpath
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple
from urllib.parse import urlsplit, urlunsplit

from filelock import FileLock

from ovd_manifests.errors import UserError
from ovd_manifests.forecast import in_bytes, nearest_folder
from ovd_manifests.privacy import without_secrets
from ovd_manifests.store import Store
from ovd_pipeline.datasets.archives import DamagedArchive, require_space, unpack
from ovd_pipeline.datasets.spec import Download, Spec
from ovd_pipeline.datasets.transfers import RemoteFile, ask_about, fetch_file

WORK = ".ovd-downloads"
_OTHER_WAYS = "Name another server with --mirror URL, or fetch the file yourself, save it as {} and rerun."


class Archive(NamedTuple):
    url: str
    folder: Path  # that it is unpacked into
    gives: Path

    @property
    def name(self) -> str:
        return posixpath.basename(urlsplit(self.url).path)

    @property
    def users_copy(self) -> Path:
        """Where a user who fetched it by other means puts it. That file is never removed."""
        return self.folder / self.name

    def work_file(self, ending: str) -> Path:
        return self.folder / WORK / f"{self.name}.{ending}"

    def is_unpacked(self) -> bool:
        is_there = self.gives.is_file() or (self.gives.is_dir() and any(self.gives.iterdir()))
        return is_there and not self.work_file("unpacking").exists()


def download_datasets(
    specs: Sequence[Spec], mirror: str | None = None, again: bool = False, dry_run: bool = False
) -> Iterator[str]:
    """Yields a line about each step. Every address and the disks are checked before the first byte."""
    wanted: dict[Archive, RemoteFile | None] = {}  # None: the archive itself is here
    for archive in _archives(specs, mirror):
        if archive.is_unpacked() and not again:
            yield f"{archive.gives} is there already"
        elif not any(archive.users_copy == other.users_copy for other in wanted):
            wanted[archive] = _source(archive)
            yield f"{_describe(archive, wanted[archive])} is to be unpacked into {archive.folder}"
    for folder, needed in _space_needed(wanted).items():
        require_space(folder, needed, "the download")
        yield f"at least {in_bytes(needed)} are needed on the disk of {folder}, and it has room"
    if dry_run:
        return
    for archive, remote in wanted.items():
        (archive.folder / WORK).mkdir(parents=True, exist_ok=True)
        with FileLock(archive.work_file("lock")):  # datasets share archives, and may be fetched at once
            if again or not archive.is_unpacked():
                _install(archive, remote)
                yield f"{archive.name} is unpacked into {archive.folder}"


def _archives(specs: Sequence[Spec], mirror: str | None) -> list[Archive]:
    archives: dict[Path, Archive] = {}
    for spec in specs:
        pages = [each for each in spec.downloads if isinstance(each, str)]
        if (pages or not spec.downloads) and not Store(spec.annotations).exists():
            advice = "\n  ".join([". See:", *pages]) if pages else ", since no manifest lists its `downloads`"
            raise UserError(f"{spec.annotations} is missing, and ovdkit cannot fetch it{advice}")
        for download in spec.downloads:
            if isinstance(download, Download):
                archive = _archive(download, mirror)
                archives.setdefault(archive.gives, archive)
    return list(archives.values())


def _archive(download: Download, mirror: str | None) -> Archive:
    if "://" in download.into:
        raise UserError(f"cannot unpack into {download.into}: download to a local folder, and copy that")
    archive = Archive(download.url, Path(download.into), Path(download.into, download.gives))
    if mirror:
        parts = urlsplit(mirror)
        path = f"{parts.path.rstrip('/')}/{archive.name}"
        archive = archive._replace(url=urlunsplit(parts._replace(path=path)))
    if not archive.url.startswith(("http://", "https://")) or not archive.name.strip("."):
        raise UserError(f"{archive.url} is not the http:// or https:// address of a file")
    return archive


def _source(archive: Archive) -> RemoteFile | None:
    if archive.users_copy.is_file() or archive.work_file("whole").exists():
        return None
    try:
        return ask_about(archive.url)
    except UserError as error:
        raise UserError(f"{error}\n{_OTHER_WAYS.format(archive.users_copy)}") from None


def _describe(archive: Archive, remote: RemoteFile | None) -> str:
    if remote is None:
        return f"{archive.name}, which is here,"
    return f"{without_secrets(remote.url)} ({in_bytes(remote.size) if remote.size else 'size unknown'})"


def _space_needed(wanted: dict[Archive, RemoteFile | None]) -> dict[Path, int]:
    """On each disk: the files, taken to be as large as their archives, and the largest archive beside them.

    That is about right for photographs. The exact size is checked as each archive is opened.
    """
    disks: dict[int, Path] = {}
    files: dict[Path, int] = {}
    largest: dict[Path, int] = {}
    for archive, remote in wanted.items():
        if remote and remote.size:
            folder = disks.setdefault(nearest_folder(archive.folder).stat().st_dev, archive.folder)
            part = archive.work_file(f"{remote.digest}.part")
            fetched = part.stat().st_size if part.exists() else 0
            files[folder] = files.get(folder, 0) + remote.size - fetched
            largest[folder] = max(largest.get(folder, 0), remote.size)
    return {folder: size + largest[folder] for folder, size in files.items()}


def _install(archive: Archive, remote: RemoteFile | None) -> None:
    whole = archive.work_file("whole")
    unpacking = archive.work_file("unpacking")
    if remote and not whole.exists():
        _fetch(archive, remote).rename(whole)
    path = whole if whole.exists() else archive.users_copy
    unpacking.touch()
    try:
        with path.open("rb") as file:
            unpack(file, archive.folder, str(archive.users_copy))
    except DamagedArchive as error:
        advice = "Rerun to fetch it afresh." if path == whole else "Remove it, and rerun."
        whole.unlink(missing_ok=True)
        raise UserError(f"{error}. {advice}") from None
    whole.unlink(missing_ok=True)
    unpacking.unlink()
    if not archive.gives.exists():
        raise UserError(f"{archive.url} was unpacked, but did not hold {archive.gives}")


def _fetch(archive: Archive, remote: RemoteFile) -> Path:
    part = archive.work_file(f"{remote.digest}.part")
    for other in part.parent.iterdir():
        if other != part and other.name.rsplit(".", 2)[::2] == [archive.name, "part"]:
            other.unlink()  # of an earlier version
    fetch_file(remote, part, archive.name)
    return part
