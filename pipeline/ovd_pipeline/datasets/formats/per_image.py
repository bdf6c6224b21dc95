"""Formats with an annotation file for each image: which files make up a split, and which image each is of."""

import posixpath
import re
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from ovd_manifests.errors import UserError
from ovd_manifests.images import is_image_name
from ovd_manifests.records import ImageRecord
from ovd_manifests.store import Store
from ovd_pipeline.datasets.formats.split_lists import find_split_lists, stem_of
from ovd_pipeline.datasets.image_files import MISSING, ImageFile, ImageFinder, path_parts, picture_key
from ovd_pipeline.datasets.source import FindFile, read_lines
from ovd_pipeline.datasets.splits import choose_by_folder, choose_split, listing, split_in

_CLASS_FLAG = re.compile(r"\s+-?[01]$")  # in a class's list: whether the image shows that class
_OTHER_VOC_TASKS = {"layout", "action", "segmentation"}


class Split(NamedTuple):
    name: str
    files: dict[str, str]  # each annotation file's name below the dataset, by its image's id
    defined_by: str


def choose_files(store: Store, names: list[str], every_name: list[str], wanted: str | None) -> Split:
    """By the dataset's lists if it has any, and otherwise by the names of its folders."""
    texts = [name for name in every_name if name.lower().endswith(".txt")]
    if lists := _voc_lists(texts) or _other_lists(store, texts, names, wanted):
        split = choose_split(lists, wanted, store.url)
        return Split(split, _listed_files(store, _by_id(names), lists, split), listing(lists[split]))
    by_folder: dict[str, list[str]] = {}
    for name in names:
        by_folder.setdefault(posixpath.dirname(name), []).append(name)
    split, chosen = choose_by_folder(by_folder, wanted, store.root)
    folders = listing(f"{posixpath.dirname(name) or '.'}/" for name in chosen)
    return Split(split, _by_id(chosen), f"the annotation files in {folders}")


def name_images(images: list[ImageRecord], split: Split, store: Store, finder: ImageFinder) -> FindFile:
    """Name each image like its annotation file, since the name inside that often outlives a renaming.

    The names inside stand only if they alone find images. Returns how to find an image's file.
    """

    def find(image_id: str, file_name: str) -> ImageFile | str:
        folder = posixpath.dirname(split.files[image_id])
        base = posixpath.basename(file_name)
        beside = finder.find_in(finder.index_of(store), posixpath.join(folder, base))
        return finder.find(file_name, split.name) if beside == MISSING else beside

    names = {image.id: image.id + (posixpath.splitext(image.file_name)[1] or ".jpg") for image in images}
    if any(find(*named) != MISSING for named in names.items()) or all(
        find(image.id, image.file_name) == MISSING for image in images
    ):
        for image in images:
            image.file_name = names[image.id]
    return lambda image: find(image.id, image.file_name)


def _by_id(names: list[str]) -> dict[str, str]:
    """An id is the path below the folder that all of them share, without its extension."""
    shared = posixpath.commonpath([posixpath.dirname(name) for name in names])
    if shared.lower().startswith("annotations/"):  # VOC's lists name what is below it
        shared = shared.partition("/")[0]
    return {posixpath.splitext(name[len(shared) :].lstrip("/"))[0]: name for name in names}


def _other_lists(
    store: Store, texts: list[str], names: list[str], wanted: str | None
) -> dict[str, list[str]]:
    texts = [name for name in texts if _OTHER_VOC_TASKS.isdisjoint(path_parts(name))]
    return find_split_lists(texts, store.read, set(map(stem_of, names)), wanted, store.url)


def _voc_lists(texts: list[str]) -> dict[str, list[str]]:
    """The files in `ImageSets/Main` that define each split."""
    lists = {name: stem_of(name) for name in texts if path_parts(name)[-3:-1] == ("imagesets", "main")}
    stems = set(lists.values())
    splits: dict[str, list[str]] = {}
    for name, stem in lists.items():
        if stem.rpartition("_")[2] not in stems - {stem}:  # not cat_train beside train
            splits.setdefault(_split_of_list(stem, stems), []).append(name)
    return splits


def _split_of_list(stem: str, stems: set[str]) -> str:
    """VoTT writes only a list for each class, such as `cat_train`; together they are the split."""
    split = split_in(stem)
    return split if split and split not in stems else stem


def _listed_files(
    store: Store, files: dict[str, str], lists: dict[str, list[str]], split: str
) -> dict[str, str]:
    """A file that is reached by a line's ending alone must not be another split's."""
    index = _Index(files)

    def lines_of(splits: Iterable[str]) -> Iterator[tuple[str, str]]:
        return (
            (name, line)
            for each in splits
            for name in lists[each]
            for line in read_lines(store.address(name))
        )

    def refusal(name: str, line: str, problem: str) -> UserError:
        return UserError(f"{store.show(name)} lists '{line}', which {problem}")

    chosen: dict[str, str] = {}
    by_ending: dict[str, tuple[str, str]] = {}  # the list and line that led to each of those ids
    for name, line in lines_of([split]):
        ids = index.ids_for(line)
        if len(ids) != 1:
            problem = f"could be {listing(files[each] for each in ids)}" if ids else "has no annotation file"
            raise refusal(name, line, problem)
        chosen[ids[0]] = files[ids[0]]
        if _folder_of(line) not in ("", _folder_of(files[ids[0]])):
            by_ending[ids[0]] = name, line
    if not chosen:
        raise UserError(f"{store.show(lists[split][0])} is empty, so its split has no images")
    for other, its_line in lines_of(lists.keys() - {split} if by_ending else ()):
        for image_id in by_ending.keys() & index.ids_for(its_line):
            name, line = by_ending[image_id]
            if _folder_of(its_line) != _folder_of(line):
                raise refusal(name, line, f"is not there; {files[image_id]} is '{its_line}' of {other}")
    return chosen


def _folder_of(line: str) -> str:
    """The last folder in a path that tells pictures apart: not `images` or `Annotations`."""
    return "".join(picture_key(line)[-2:-1])


class _Index:
    """Finds the annotation files that a list's line may mean."""

    def __init__(self, files: dict[str, str]) -> None:
        self.files = files
        self.by_ending: dict[tuple[str, ...], list[str]] = {}
        for image_id, name in files.items():
            parts = path_parts(posixpath.splitext(name)[0])
            for start in range(len(parts)):
                self.by_ending.setdefault(parts[start:], []).append(image_id)

    def ids_for(self, line: str) -> list[str]:
        """A line is an id or a path, alone or followed by a flag or by its annotation's path."""
        for text in (line, _CLASS_FLAG.sub("", line), line.split()[0], line.split()[-1]):
            if text in self.files:
                return [text]
            has_extension = is_image_name(text) or text.lower().endswith((".xml", ".json"))
            parts = path_parts(posixpath.splitext(text)[0] if has_extension else text)
            for start in range(len(parts)):
                if parts[start:] in self.by_ending:
                    return self.by_ending[parts[start:]]
        return []
