"""Finding the file that an annotation names, without ever leaving the dataset's folders."""

import posixpath
import unicodedata
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from typing import NamedTuple
from urllib.parse import unquote

from ovd_manifests.images import is_image_name
from ovd_manifests.store import Entry, Store
from ovd_manifests.walking import walk
from ovd_pipeline.datasets.splits import standard_split

MISSING = "missing image"


class ImageFile(NamedTuple):
    folder: int  # which of the image folders
    name: str  # below it
    size: int


class ImageFinder:
    """Tries a name as written below each folder, then the one file anywhere below them that ends like it."""

    def __init__(self, folders: Sequence[str], split: str = "") -> None:
        """Given the annotations' split, a namesake in another split's folder is never taken."""
        self._other_splits = {"train", "val", "test"} - {standard_split(split)} if split else set()
        self.stores = [Store(folder) for folder in folders]
        self._real_roots = [Path(store.root).resolve() for store in self.stores if store.is_local]
        self._listings: dict[tuple[int, str], dict[str, Entry]] = {}
        self._inside: dict[tuple[int, str], bool] = {}

    def find(self, file_name: str) -> ImageFile | str:
        """The file, or the reason that there is none."""
        name = posixpath.normpath(file_name.replace("\\", "/"))
        folder, base = posixpath.split(name)
        if not name.startswith(("/", "../")) and "\0" not in name:
            for index in range(len(self.stores)):
                if entry := self._listing(index, folder).get(base):
                    return self._checked(index, name, entry)
        for spelling in (name, unquote(name)):  # Label Studio writes URLs
            parts = _comparable(spelling).replace("?d=", "/").split("/")
            candidates = self._by_stem.get(posixpath.splitext(parts[-1])[0], [])
            if candidates := [each for each in candidates if self._may_stand_for(name, each[2])]:
                scores = [_likeness(parts, _comparable(path).split("/")) for path, *_ in candidates]
                if scores.count(max(scores)) > 1:
                    return "ambiguous image name"
                return self._checked(*candidates[scores.index(max(scores))][1:])
        return MISSING

    def example(self) -> str | None:
        """The path of some image that is there."""
        found = next(iter(self._by_stem.values()), None)
        return self.stores[found[0][1]].show(found[0][2]) if found else None

    def _may_stand_for(self, name: str, found: str) -> bool:
        """Cameras and splits repeat file names, so a namesake in a rival folder is another picture."""
        folder, parts = posixpath.dirname(name), found.split("/")[:-1]
        if any(standard_split(part) in self._other_splits for part in parts if part not in name.split("/")):
            return False
        is_elsewhere = folder and not f"/{posixpath.dirname(found)}".endswith(f"/{folder}")
        return not (is_elsewhere and folder in self._folders_with_images)

    @cached_property
    def _folders_with_images(self) -> set[str]:
        """Every ending of their paths, so `a/b` also as `b`."""
        paths = {posixpath.dirname(found[2]) for each in self._by_stem.values() for found in each}
        return {path.split("/", depth)[-1] for path in paths for depth in range(path.count("/") + 1)}

    def _listing(self, index: int, folder: str) -> dict[str, Entry]:
        if (index, folder) not in self._listings:
            entries = self.stores[index].entries(folder)
            self._listings[index, folder] = {entry.name: entry for entry in entries if not entry.is_folder}
        return self._listings[index, folder]

    @cached_property
    def _by_stem(self) -> dict[str, list[tuple[str, int, str, Entry]]]:
        seen: set[str] = set()
        by_stem: dict[str, list[tuple[str, int, str, Entry]]] = {}
        for index, store in enumerate(self.stores):
            for name, entry in walk(store):
                if is_image_name(name) and (path := store.path(name)) not in seen:
                    seen.add(path)
                    stem = posixpath.splitext(_comparable(entry.name))[0]
                    by_stem.setdefault(stem, []).append((path, index, name, entry))
        return by_stem

    def _checked(self, index: int, name: str, entry: Entry) -> ImageFile | str:
        place = index, name if entry.is_link else posixpath.dirname(name)
        if self.stores[index].is_local and place not in self._inside:
            real = Path(self.stores[index].path(place[1])).resolve()
            self._inside[place] = any(real.is_relative_to(root) for root in self._real_roots)
        if not self._inside.get(place, True):
            return "image linked from outside the dataset"
        return ImageFile(index, name, entry.size) if entry.size else "empty image"


def _comparable(name: str) -> str:
    """Windows ignores case, and macOS stores accents apart."""
    return unicodedata.normalize("NFC", name).casefold()


def _likeness(wanted: list[str], found: list[str]) -> int:
    """How many parts two paths share at their ends."""
    pairs = zip(reversed(wanted), reversed(found), strict=False)
    return next((count for count, (one, other) in enumerate(pairs) if one != other), len(wanted))
