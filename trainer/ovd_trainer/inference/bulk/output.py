"""Owning `detect`'s folder, so that its pictures, labels and listings always come from one run."""

import os
import posixpath
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import cache
from pathlib import Path
from typing import BinaryIO

from ovd_manifests.errors import UserError
from ovd_manifests.ownership.exclusive import exclusive_use
from ovd_manifests.ownership.layout import Layout, Recogniser, refuse_foreign_files
from ovd_manifests.ownership.results import Results
from ovd_manifests.store import TEMPORARY, Store
from ovd_trainer.inference.bulk import journal
from ovd_trainer.inference.bulk.names import (
    DETECTIONS,
    DRAWN,
    IMAGES,
    INDEXES,
    LABELS,
    Format,
    picture_name,
    video_name,
)
from ovd_trainer.inference.bulk.sources import Source

_ALL_INDEXES = [name for names in INDEXES.values() for name in names]
_NO_NAMES = r"(?!)"


class Output:
    def __init__(self, store: Store, sources: Sequence[Source], form: Format, with_pictures: bool) -> None:
        """Refuses at once if another's file is in the way. Writes nothing yet."""
        self.store = store
        self.form = form
        self.is_dataset = form != Format.JSON
        self.with_pictures = with_pictures
        self._is_released = _released_files(store)
        self._files = Results(store, (), self._is_released)
        store.exists()  # refuses storage that cannot be reached
        present = self._present()
        earlier = self._earlier_files(present)
        wanted = self._wanted(present, sources)
        refuse_foreign_files(
            store, [name for name in sorted({*earlier, *wanted}) if not self._files.owns(name)]
        )
        if self.is_dataset:
            refuse_foreign_files(store, [name for name in (IMAGES, LABELS) if store.is_file(name)])
        if earlier:
            _refuse_own_files_as_sources(store, earlier, sources)
        self._stale: set[str] = set()

    @contextmanager
    def locked(self) -> Iterator[None]:
        """Object storage has no locks."""
        with ExitStack() as held:
            if self.store.is_local:
                held.enter_context(
                    exclusive_use(Store(self.store.address(journal.FOLDER)), Layout(_NO_NAMES))
                )
            yield

    def begin(self, is_new_run: bool) -> None:
        """Until the run finishes, the folder has no listing that its files could disagree with."""
        self._stale = set(self._earlier_files(self._present()))
        for name in _ALL_INDEXES:
            if name in self._stale:
                self._files.remove(name)
                self._stale.remove(name)
        Layout(_NO_NAMES, (IMAGES, LABELS)).remove_temporary_files(self.store)
        if is_new_run:
            self.remove_stale_files()

    def remove_stale_files(self) -> None:
        """Those of an earlier run that this one has neither written nor kept."""
        for name in sorted(self._stale):
            self._files.remove(name)
        if any("/" in name for name in self._stale):
            self.store.remove_if_empty(IMAGES)
            self.store.remove_if_empty(LABELS)
        self._stale = set()

    def holds(self, name: str, digest: str) -> bool:
        return self.store.is_file(name) and self.store.file_info(name).sha256 == digest

    def keep(self, name: str) -> None:
        self._stale.discard(name)

    def write(self, name: str, data: bytes) -> None:
        with self.create(name) as file:
            file.write(data)

    @contextmanager
    def create(self, name: str) -> Iterator[BinaryIO]:
        self.keep(name)
        with self._files.create(name) as file:
            yield file

    def _present(self) -> list[str]:
        """Whatever now has a name that `detect` uses in some format."""
        top = [name for name in self.store.names() if name in _ALL_INDEXES or DRAWN.fullmatch(name)]
        below = [name for folder in (IMAGES, LABELS) for name in self.store.names(folder)]
        return top + [name for name in below if not TEMPORARY.fullmatch(posixpath.basename(name))]

    def _earlier_files(self, present: list[str]) -> list[str]:
        recorded = set(self._files.recorded(present))
        return [name for name in present if name in recorded or self._is_released(self.store, name)]

    def _wanted(self, present: list[str], sources: Sequence[Source]) -> list[str]:
        """Those of these names that this run needs. A stranger among a dataset's images would join it."""
        names = {*INDEXES[Format.JSON], *INDEXES[self.form]}
        if self.with_pictures and present:
            names |= {name(source.stem) for source in sources for name in (picture_name, video_name)}
        in_dataset = [name for name in present if "/" in name and "/." not in name]
        return [name for name in present if name in names] + (in_dataset if self.is_dataset else [])


def _released_files(out: Store) -> Recogniser:
    """ovdkit 0.2 kept no records. Its files are its detections.json and the pictures that it names."""

    @cache
    def listing() -> bytes:
        if not out.is_file(DETECTIONS) or Results(out, ()).recorded([DETECTIONS]):
            return b""
        text = out.read(DETECTIONS)
        return text if text.startswith(b'[\n  {\n    "image": ') and b'\n    "picture": ' in text else b""

    def is_released(_: Store, name: str) -> bool:
        is_named = DRAWN.fullmatch(name) and os.fsencode(f'/{name}",') in listing()
        return bool(is_named or (name == DETECTIONS and listing()))

    return is_released


def _refuse_own_files_as_sources(out: Store, earlier: list[str], sources: Sequence[Source]) -> None:
    def place(store: Store) -> str:
        return str(Path(store.path()).resolve()) if store.is_local else store.location

    folder = place(out)
    ours = {f"{folder}/{name}" for name in earlier}
    for source in sources:
        if place(Store(source.address)) in ours:
            raise UserError(f"{source.shown} would be replaced by this run: choose another --out")
