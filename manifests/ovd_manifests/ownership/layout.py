"""The names that a command uses in its output folder. Files with other names are never touched."""

import posixpath
import re
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from ovd_manifests.errors import UserError
from ovd_manifests.store import TEMPORARY, Store

RECORDS = ".ovdkit"  # the folder that says what ovdkit wrote, in outputs that have no manifest

# Tells by its content whether a file is from ovdkit 0.2, which kept no such records.
Recogniser = Callable[[Store, str], bool]


def recognise_nothing(store: Store, name: str) -> bool:
    return False


class Layout(NamedTuple):
    pattern: str  # a regular expression for the whole name, below the output folder
    folders: tuple[str, ...] = ()  # the subfolders that those names lie in

    def present(self, out: Store) -> list[str]:
        """Whatever has one of these names now, or stands where one of the subfolders belongs."""
        in_the_way = [name for name in out.sizes() if name in self.folders]
        names = (name for name in self._all_names(out) if not TEMPORARY.fullmatch(posixpath.basename(name)))
        return in_the_way + [name for name in names if re.fullmatch(self.pattern, name)]

    def remove_temporary_files(self, out: Store) -> None:
        """Remove what killed writers left behind."""
        for name in self._all_names(out):
            if match := TEMPORARY.fullmatch(posixpath.basename(name)):
                target = match["target"]
                if not target or re.fullmatch(self.pattern, posixpath.join(posixpath.dirname(name), target)):
                    out.remove(name)

    def _all_names(self, out: Store) -> Iterator[str]:
        for folder in ("", *self.folders):
            yield from out.names(folder)


def refuse_foreign_files(out: Store, names: Sequence[str]) -> None:
    if names:
        others = f" (and {len(names) - 1:,} more)" if len(names) > 1 else ""
        raise UserError(
            f"{out.show(names[0])}{others} is in the way, and ovdkit has no record of writing it: "
            "move it, or use another --out"
        )
