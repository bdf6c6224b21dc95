"""The names that exports give their splits."""

import posixpath
import re
from collections.abc import Collection

from ovd_manifests.errors import UserError

_ALIASES = {"valid": "val", "validation": "val", "training": "train", "testing": "test"}


def standard_split(name: str) -> str:
    """`Validation`, `valid` and `val2017` are all `val`."""
    name = re.sub(r"20\d\d$", "", name.lower())
    return _ALIASES.get(name, name)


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


def coco_split(path: str) -> str:
    """`valid/_annotations.coco.json` is `valid`, and `annotations/instances_Train.json` is `Train`."""
    folder, name = posixpath.split(path)
    stem = name.removesuffix(".json")
    if stem.startswith(("instances_", "captions_")):
        return stem.partition("_")[2]
    words = [*re.split(r"[\W_]+", stem), posixpath.basename(folder)]
    return next((word for word in words if standard_split(word) in ("train", "val", "test")), "")
