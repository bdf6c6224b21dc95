"""Formats with an annotation file for each image: which files make up a split, and which image each is of."""

import posixpath
import re
from typing import NamedTuple

from ovd_manifests.errors import UserError
from ovd_manifests.images import is_image_name
from ovd_manifests.records import ImageRecord
from ovd_manifests.store import Store
from ovd_pipeline.datasets.image_files import MISSING, ImageFile, ImageFinder, path_parts
from ovd_pipeline.datasets.source import FindFile, read_lines
from ovd_pipeline.datasets.splits import choose_by_folder, choose_split, is_split_list, listing, split_in

_CLASS_FLAG = re.compile(r"\s+-?[01]$")  # in a class's list: whether the image shows that class


class Split(NamedTuple):
    name: str
    files: dict[str, str]  # each annotation file's name below the dataset, by its image's id
    defined_by: str


def choose_files(store: Store, names: list[str], every_name: list[str], wanted: str | None) -> Split:
    """By the dataset's lists if it has any, and otherwise by the names of its folders."""
    if lists := _split_lists(every_name):
        split = choose_split(lists, wanted, store.url)
        files = _listed_files(store, _by_id(names), lists[split])
        return Split(split, files, listing(lists[split]))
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
        folder, base = posixpath.dirname(split.files[image_id]), posixpath.basename(file_name)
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


def _split_lists(names: list[str]) -> dict[str, list[str]]:
    """The text files that define each split."""
    texts = {name: posixpath.basename(name)[:-4] for name in names if name.lower().endswith(".txt")}
    main = {name: stem for name, stem in texts.items() if path_parts(name)[-3:-1] == ("imagesets", "main")}
    lists = main or {
        name: stem
        for name, stem in texts.items()
        if is_split_list(stem)
        and not {"layout", "action", "segmentation"} & set(path_parts(name))  # VOC's other tasks
    }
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


def _listed_files(store: Store, files: dict[str, str], lists: list[str]) -> dict[str, str]:
    by_ending: dict[tuple[str, ...], list[str]] = {}
    for image_id, name in files.items():
        parts = path_parts(posixpath.splitext(name)[0])
        for start in range(len(parts)):
            by_ending.setdefault(parts[start:], []).append(image_id)

    def resolve(line: str, where: str) -> str:
        # A line is an id or a path, alone or followed by a flag or by its annotation's path.
        for text in (line, _CLASS_FLAG.sub("", line), line.split()[0], line.split()[-1]):
            if text in files:
                return text
            has_extension = is_image_name(text) or text.lower().endswith((".xml", ".json"))
            parts = path_parts(posixpath.splitext(text)[0] if has_extension else text)
            ids = next((by_ending[parts[n:]] for n in range(len(parts)) if parts[n:] in by_ending), [])
            if len(ids) > 1:
                raise UserError(f"{where} lists '{line}', which could be {listing(files[i] for i in ids)}")
            if ids:
                return ids[0]
        raise UserError(f"{where} lists '{line}', which has no annotation file")

    ids = [resolve(line, store.show(name)) for name in lists for line in read_lines(store.address(name))]
    if not ids:
        raise UserError(f"{store.show(lists[0])} is empty, so its split has no images")
    return {image_id: files[image_id] for image_id in ids}
