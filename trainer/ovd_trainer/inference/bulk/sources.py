"""The files that `detect` is asked about, and the names of what is written for each."""

import hashlib
import os
import posixpath
import re
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple
from urllib.parse import unquote, urlsplit

from ovd_manifests.errors import UserError
from ovd_manifests.images import is_image_name
from ovd_manifests.ownership.layout import RECORDS
from ovd_manifests.ownership.results import Results
from ovd_manifests.store import Store
from ovd_manifests.walking import walk
from ovd_trainer.inference.bulk.names import DRAWN, FRAME, IMAGES
from ovd_trainer.inference.video import is_video_name

LONGEST_STEM = 200  # bytes; file systems allow 255 in a name


class Source(NamedTuple):
    address: str  # a path or URL, which may hold a password
    name: str  # below the folder that it was found in
    stem: str  # begins the names of its outputs, and no other source's

    @property
    def is_video(self) -> bool:
        return is_video_name(self.name)

    @property
    def shown(self) -> str:
        return valid_text(Store(self.address).show())


class Listing(NamedTuple):
    sources: list[Source]
    other_files: int  # in the folders: neither images nor videos, or made by `detect` itself


def list_sources(locations: Sequence[str], out: Store | None = None) -> Listing:
    """Each file, and every image and video below each folder."""
    names: dict[str, str] = {}  # by address
    other_files = 0
    for location in locations:
        store = Store(location)
        if not _is_folder(store):
            names[location] = posixpath.basename(
                unquote(urlsplit(location).path) if store.is_http else location
            )
            continue
        everything = [name for name, _ in walk(store)]
        wanted = _media(store, everything, out)
        if not wanted:
            raise UserError(f"{store.show()} holds no images or videos")
        other_files += len(everything) - len(wanted)
        names |= {store.address(name): name for name in wanted}
    stems = _distinct_stems(names)
    sources = [Source(address, valid_text(name), stems[address]) for address, name in names.items()]
    return Listing(sources, other_files)


def valid_text(name: str) -> str:
    """A file's name as valid text, which JSON needs and file systems do not."""
    return os.fsencode(name).decode(errors="replace")


def _is_folder(store: Store) -> bool:
    if store.is_http:  # a web server answers for a folder as it does for a file
        path = urlsplit(store.url).path
        is_named_file = is_image_name(path) or is_video_name(path)
        if not is_named_file and store.entries():
            return True
    if not store.exists():
        raise UserError(f"{store.show()} does not exist")
    return not (store.is_http or store.is_file() or Path(store.path()).is_fifo())


def _media(folder: Store, names: list[str], out: Store | None) -> list[str]:
    """The images and videos, less the pictures and copies that earlier runs left among them."""
    media = [
        name for name in names if (is_image_name(name) or is_video_name(name)) and not DRAWN.fullmatch(name)
    ]
    copies: set[str] = set()
    for place in {posixpath.dirname(name) for name in media}:
        parent, last = posixpath.split(place)
        dataset = Store(folder.address(parent))
        is_asked_for = not parent and (out is None or dataset.location != out.location)
        if last == IMAGES and not (is_asked_for or folder.is_http) and dataset.exists(RECORDS):
            written = Results(dataset, ()).recorded(dataset.names(IMAGES))
            copies |= {posixpath.join(parent, name) for name in written}
    return [name for name in media if name not in copies]


def _distinct_stems(names: dict[str, str]) -> dict[str, str]:
    """`day/a.jpg` gives `day-a`. Only stems that would clash get a digest, so that others never change."""
    stems = {address: _plain_stem(name) for address, name in names.items()}
    counts = Counter(stem.casefold() for stem in stems.values())
    for address, stem in stems.items():
        frame = FRAME.fullmatch(stem.casefold())
        if counts[stem.casefold()] > 1 or (frame and counts[frame["video"]]):
            digest = hashlib.sha256(os.fsencode(Store(address).show())).hexdigest()[:12]
            stems[address] = f"{stem}-{digest}"
    return stems


def _plain_stem(name: str) -> str:
    stem = valid_text(posixpath.splitext(name)[0]).replace("/", "-").lstrip(".")
    stem = re.sub(r"[\\\x00-\x1f]", "_", stem)
    return stem.encode()[:LONGEST_STEM].decode(errors="ignore") or "image"
