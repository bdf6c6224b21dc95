"""Text files that list a split's images, in a dataset that does not say which files those are."""

import posixpath
import re
from collections.abc import Callable, Collection, Iterable

from ovd_manifests.errors import UserError
from ovd_pipeline.datasets.splits import SPLITS, listing, standard_split

_FILLERS = ("list", "set", "split", "autosplit", "files", "ids", "images")
_SPLIT_WORDS = (*SPLITS, "trainval")


def find_split_lists(
    texts: Iterable[str], read: Callable[[str], bytes], stems: Collection[str], wanted: str | None, where: str
) -> dict[str, list[str]]:
    """The lists by their split. `stems` are the dataset's images' names, without folders or extensions.

    A list has a usual name, such as `train_list.txt`, or else begins with one of those images.
    """
    usual: dict[str, list[str]] = {}
    others: list[str] = []
    for name in texts:
        words = [word for word in _words(stem_of(name)) if word not in _FILLERS]
        if len(words) == 1 and words[0] in _SPLIT_WORDS:
            usual.setdefault(words[0], []).append(name)
        elif stem_of(name) not in stems and _begins_with_image(read(name), stems):
            others.append(name)
    splits = [_split_named(name) for name in others]
    if not usual and not any(splits):
        return {}
    lists = dict(usual)
    for name, split in zip(others, splits, strict=True):
        is_its_only_list = split and split not in usual and splits.count(split) == 1  # and not one fold's
        lists.setdefault(split if is_its_only_list else stem_of(name), []).append(name)
    if not wanted and not {"train", "trainval"} & {*usual, *splits}:
        names = listing(posixpath.basename(name) for each in lists.values() for name in each)
        raise UserError(
            f"{where} lists images in {names}, but has no list for training: "
            f"add a train.txt, or choose with --split {next(iter(lists))}"
        )
    return lists


def stem_of(path: str) -> str:
    return posixpath.splitext(posixpath.basename(path))[0]


def _words(text: str) -> list[str]:
    return [standard_split(word) for word in re.split(r"[\W_]+", text) if word]


def _split_named(name: str) -> str:
    """`val` for `2007_val.txt`, `hats_valid.txt` or `val5k.txt`."""
    words = _words(re.sub(r"\d", " ", stem_of(name)))
    return next((word for word in reversed(words) if word in _SPLIT_WORDS), "")


def _begins_with_image(text: bytes, stems: Collection[str]) -> bool:
    line = text.decode("utf-8-sig", errors="replace").strip().partition("\n")[0].strip().replace("\\", "/")
    paths = [line, *line.split()[:1]]  # alone, or with more after it
    return any(posixpath.basename(path) in stems or stem_of(path) in stems for path in paths)
