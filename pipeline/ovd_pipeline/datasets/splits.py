"""The names that exports give their splits, and which of them is meant."""

import posixpath
import re
from collections.abc import Collection, Iterable, Mapping
from typing import TypeVar

from ovd_manifests.errors import UserError

T = TypeVar("T")
SPLITS = ("train", "val", "test")
_ALIASES = {
    "training": "train",
    "testing": "test",
    **dict.fromkeys(("valid", "validate", "validation", "eval"), "val"),
}


def standard_split(name: str) -> str:
    """`Validation`, `valid` and `val2017` are all `val`."""
    name = re.sub(r"20\d\d$", "", name.lower())
    return _ALIASES.get(name, name)


def split_in(path: str) -> str:
    """The last word of a path that names a split, as it is spelt: `train` in `obj_train_data/cam1`."""
    words = re.split(r"[\W_]+", path)
    return next((word for word in reversed(words) if standard_split(word) in SPLITS), "")


def choose_split(available: Collection[str], wanted: str | None, where: str) -> str:
    """The split asked for; otherwise the training split, or the only one."""
    if wanted is not None and wanted in available:
        return wanted
    matches = [name for name in available if standard_split(name) == standard_split(wanted or "train")]
    if not wanted and len(available) == 1:
        matches = list(available)
    if len(matches) != 1:
        choices = ", ".join(sorted(filter(None, available))) or "none; leave out --split"
        raise UserError(f"{where} has no single '{wanted or 'train'}' split. Splits for --split: {choices}")
    return matches[0]


def choose_by_folder(items: Mapping[str, list[T]], wanted: str | None, where: str) -> tuple[str, list[T]]:
    """A split and what it holds, where only the names of folders tell. `items` are by their folder."""
    groups: dict[str, list[T]] = {}
    for folder, inside in items.items():
        groups.setdefault(standard_split(split_in(folder)), []).extend(inside)
    if list(groups) == [""]:  # the dataset's own folder may be the split
        groups = {standard_split(split_in(posixpath.basename(where))): groups[""]}
    elif "" in groups and "train" not in groups:
        groups["train"] = groups.pop("")
    elif "" in groups and not wanted:
        other = next(folder for folder in items if not split_in(folder)) or "."
        raise UserError(
            f"{where} has annotations both in a training split's folder and in '{other}', which names no "
            "split: choose the first with --split train, or give the path of one folder"
        )
    split = choose_split(groups, wanted, where)
    return split, groups[split]


def coco_split(path: str) -> str:
    """`valid/_annotations.coco.json` is `valid`, and `annotations/instances_Train.json` is `Train`."""
    folder, name = posixpath.split(path)
    stem = posixpath.splitext(name)[0]
    if stem.startswith(("instances_", "captions_")):
        return stem.partition("_")[2]
    own_folder = posixpath.basename(folder.removesuffix("/annotations"))
    return split_in(stem) or (own_folder if standard_split(own_folder) in SPLITS else "")


def listing(names: Iterable[str], most: int = 4) -> str:
    """A few names, for a message."""
    unique = list(dict.fromkeys(names))
    return ", ".join(unique[:most]) + (f" and {len(unique) - most:,} more" if len(unique) > most else "")
