"""Finding the file that an annotation names, without ever leaving the dataset's folders."""

import posixpath
import re
import unicodedata
from collections.abc import Sequence
from functools import cache, cached_property
from pathlib import Path
from typing import NamedTuple
from urllib.parse import unquote

from ovd_manifests.images import is_image_name
from ovd_manifests.store import Entry, Store
from ovd_manifests.walking import walk
from ovd_pipeline.datasets.splits import split_in, standard_split

MISSING = "missing image"
AMBIGUOUS = "ambiguous image name"
LINKED = "image linked from outside the dataset"
Parts = tuple[str, ...]
# Folders that say what kind of file they hold, and not which picture it is about.
_KIND_FOLDER = re.compile(r"(jpeg|png)?images?|imgs?|data|labels?|annotations?|annots?|xmls?|jsons?|txts?")
_UPLOAD_PREFIX = re.compile(r"(?<![^/])[0-9a-f]{8}(-|__)(?=[^/]+$)")  # Label Studio's, on a file's name


class ImageFile(NamedTuple):
    folder: int  # which of the image folders
    name: str  # below it
    size: int


class _Found(NamedTuple):
    folder: int
    name: str
    entry: Entry


class ImageFinder:
    """Tries a name as written below each folder, then the one file anywhere below them that ends like it.

    Cameras and splits repeat file names, so a namesake is another picture if it lies in another split's
    folder, or if the folder that the name gives is here too.
    """

    def __init__(self, folders: Sequence[str]) -> None:
        self.stores = [Store(folder) for folder in folders]
        self._indexes = {store.location: index for index, store in enumerate(self.stores)}
        self._real_roots = [Path(store.root).resolve() for store in self.stores if store.is_local]
        self._inside: dict[tuple[int, str], bool] = {}
        self._listing = cache(self._list_folder)
        self._endings = cache(self._index_endings)
        self._best = cache(self._best_files)

    def find(self, file_name: str, split: str = "") -> ImageFile | str:
        """The file, or the reason that there is none."""
        name = posixpath.normpath(file_name.replace("\\", "/"))
        if not name.startswith(("/", "../")) and "\0" not in name:
            for index in range(len(self.stores)):
                if (file := self.find_in(index, name)) != MISSING:
                    return file
        from_url = unquote(name).replace("?d=", "/").replace("\\", "/")  # Label Studio writes URLs
        for spelling in dict.fromkeys((name, from_url, _UPLOAD_PREFIX.sub("", from_url))):
            if found := self._by_ending(spelling, split):
                return self._checked(*found[0]) if len(found) == 1 else AMBIGUOUS
        return MISSING

    def find_in(self, index: int, name: str) -> ImageFile | str:
        """The file of exactly this name below one of the folders."""
        folder, base = posixpath.split(name)
        entry = self._listing(index, folder).get(base)
        return self._checked(index, name, entry) if entry else MISSING

    def index_of(self, folder: Store) -> int:
        return self._indexes[folder.location]

    def path_of(self, file: ImageFile) -> str:
        return self.stores[file.folder].path(file.name)

    def example(self) -> str | None:
        """The path of some image that is there."""
        found = next(iter(self._by_stem.values()), None)
        return self.stores[found[0].folder].show(found[0].name) if found else None

    def _by_ending(self, name: str, split: str) -> list[_Found]:
        """The files that share the longest ending with the name. Several mean that it is ambiguous."""
        key = picture_key(name)
        parts = path_parts(name)
        if not key or key[-1] not in self._by_stem:
            return []
        parent = parts[-2] if len(parts) > 1 and parts[-2] in self._folder_names else ""
        splits = frozenset(standard_split(split_in(each)) for each in (split, *parts[-3:-1])) - {""}
        shortest = 2 if len(key) > 1 and key[-2] in self._folder_names else 1
        for length in range(len(key), shortest - 1, -1):
            if found := self._best(key[-length:], parent, posixpath.splitext(parts[-1])[1], splits):
                return found
        return []

    def _best_files(self, ending: Parts, parent: str, extension: str, splits: frozenset[str]) -> list[_Found]:
        """A file in no further folder of its own comes first, and then one with the same extension."""
        ranked: dict[tuple[bool, bool], list[_Found]] = {}
        for found in self._endings(ending[-1]).get(ending, ()):
            its_split = standard_split(split_in(posixpath.dirname(found.name)))
            if its_split and splits and its_split not in splits:
                continue
            if parent and parent not in path_parts(self.stores[found.folder].path(found.name)):
                continue
            folders = picture_key(found.name)[: -len(ending)]
            own_folders = [part for part in folders if standard_split(split_in(part)) not in splits]
            rank = not own_folders, found.name.lower().endswith(extension)
            ranked.setdefault(rank, []).append(found)
        return ranked[max(ranked)] if ranked else []

    def _index_endings(self, stem: str) -> dict[Parts, list[_Found]]:
        endings: dict[Parts, list[_Found]] = {}
        for found in self._by_stem[stem]:
            key = picture_key(self.stores[found.folder].path(found.name))
            for start in range(len(key)):
                endings.setdefault(key[start:], []).append(found)
        return endings

    @cached_property
    def _by_stem(self) -> dict[str, list[_Found]]:
        seen: set[str] = set()
        by_stem: dict[str, list[_Found]] = {}
        for index, store in enumerate(self.stores):
            for name, entry in walk(store):
                if is_image_name(name) and (path := store.path(name)) not in seen:
                    seen.add(path)
                    by_stem.setdefault(picture_key(entry.name)[-1], []).append(_Found(index, name, entry))
        return by_stem

    @cached_property
    def _folder_names(self) -> set[str]:
        """Of those that hold images, directly or not."""
        folders = {posixpath.dirname(found.name) for each in self._by_stem.values() for found in each}
        return {part for folder in folders for part in path_parts(folder)}

    def _list_folder(self, index: int, folder: str) -> dict[str, Entry]:
        return {entry.name: entry for entry in self.stores[index].entries(folder) if not entry.is_folder}

    def _checked(self, index: int, name: str, entry: Entry) -> ImageFile | str:
        place = index, name if entry.is_link else posixpath.dirname(name)
        if self.stores[index].is_local and place not in self._inside:
            real = Path(self.stores[index].path(place[1])).resolve()
            self._inside[place] = any(real.is_relative_to(root) for root in self._real_roots)
        if not self._inside.get(place, True):
            return LINKED
        return ImageFile(index, name, entry.size) if entry.size else "empty image"


def path_parts(path: str) -> Parts:
    """For comparing paths: Windows ignores case, and macOS stores accents apart."""
    parts = unicodedata.normalize("NFKC", path).strip().casefold().replace("\\", "/").split("/")
    return tuple(part for part in parts if part not in ("", ".", ".."))


def picture_key(path: str) -> Parts:
    """What an image's path shares with its annotation's: `cam1/labels/a.txt` is `cam1`, `a`."""
    parts = path_parts(path)
    folders = [part for part in parts[:-1] if not _KIND_FOLDER.fullmatch(part)]
    return (*folders, posixpath.splitext(parts[-1])[0]) if parts else ()


def shared_ending(one: str, other: str) -> int:
    """How many parts two paths have in common at their ends."""
    return len(posixpath.commonprefix([path_parts(one)[::-1], path_parts(other)[::-1]]))


def doubtful_names(names: Sequence[str], path: str) -> set[str]:
    """Of several names that led to one file, those that may mean another picture, which is absent."""
    likeness = {name: shared_ending(name, path) for name in names}
    best = max(names, key=lambda name: (likeness[name], -len(path_parts(name))))
    rivals = {
        name
        for name in names
        if shared_ending(name, best) < min(len(path_parts(name)), len(path_parts(best)))
    }
    is_certain = likeness[best] == len(path_parts(best)) or all(likeness[n] < likeness[best] for n in rivals)
    return rivals if is_certain else set(names)
