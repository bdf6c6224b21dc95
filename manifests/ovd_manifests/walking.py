"""Listing all that lies below a folder."""

import posixpath
from collections.abc import Iterator
from pathlib import Path

from ovd_manifests.store import Entry, Store


def walk(store: Store, folder: str = "") -> Iterator[tuple[str, Entry]]:
    """Every visible file below a folder. A link to a folder is followed, unless it leads back up."""
    for entry in store.entries(folder):
        name = posixpath.join(folder, entry.name)
        if entry.name.startswith((".", "__MACOSX")):
            continue
        if not entry.is_folder:
            yield name, entry
        elif not entry.is_link or not _leads_back(Path(store.path(name))):
            yield from walk(store, name)


def _leads_back(link: Path) -> bool:
    return any(parent.resolve().is_relative_to(link.resolve()) for parent in link.parents)
