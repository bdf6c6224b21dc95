"""Which images of a YOLO dataset are in a split."""

import posixpath
from typing import NamedTuple

from ovd_manifests.errors import UserError
from ovd_manifests.images import is_image_name
from ovd_pipeline.datasets.formats.split_lists import find_split_lists, stem_of
from ovd_pipeline.datasets.formats.yolo_config import Config
from ovd_pipeline.datasets.formats.yolo_files import YoloFiles
from ovd_pipeline.datasets.image_files import path_parts, shared_ending
from ovd_pipeline.datasets.splits import choose_by_folder, choose_split, listing

EXACT = 1000  # the likeness of a path that is there as written


class Claim(NamedTuple):
    """Why an image is taken to be in a split."""

    written: str  # the path in the split's definition
    likeness: int  # how many parts of its end are there


def split_images(files: YoloFiles, config: Config, wanted: str | None, where: str) -> tuple[list[str], str]:
    """The images' paths, and what defined them. Listed images that are absent are among them."""
    definitions = config.splits or _lists(files, wanted, where)
    if not definitions:
        return _by_folder(files, wanted)
    split = choose_split(definitions, wanted, where)
    places = _Places(files, config.base)
    members: dict[str, Claim] = {}
    for entry in definitions[split]:
        if (found := places.members(entry)) is None:
            raise UserError(f"{where} names '{entry}', which is not there: give its dataset with --images")
        members |= found
    for other, entries in definitions.items():
        for entry in entries if other != split else ():
            _refuse_crossing(members, places.members(entry) or {}, other, where)
    named_in = f"{posixpath.basename(where)}: " if config.splits else ""
    entries = [posixpath.basename(entry) if entry.startswith("/") else entry for entry in definitions[split]]
    return list(members), named_in + listing(entries)


def _refuse_crossing(members: dict[str, Claim], others: dict[str, Claim], other: str, where: str) -> None:
    """An image that was reached by the ending of a path is not taken from a split that names it as well."""
    for image in members.keys() & others.keys():
        ours = members[image]
        theirs = others[image]
        if ours.written != theirs.written and ours.likeness < EXACT and ours.likeness <= theirs.likeness:
            raise UserError(
                f"{where} names '{ours.written}', which is not there, and what ends like it is the '{other}' "
                "split's: mend the path, or give its dataset with --images"
            )


def _lists(files: YoloFiles, wanted: str | None, where: str) -> dict[str, list[str]]:
    """Darknet's train.txt, and the like."""
    texts = [path for path in files.spare_labels() if not any(files.box_lines(path))]
    lists = find_split_lists(texts, files.read, set(map(stem_of, files.images)), wanted, where)
    return {split: list(map(files.name, paths)) for split, paths in lists.items()}


def _by_folder(files: YoloFiles, wanted: str | None) -> tuple[list[str], str]:
    """A folder in which no image has labels is no part of any split. One may hold masks, or results."""
    by_folder: dict[str, list[str]] = {}
    for image in files.images:
        by_folder.setdefault(posixpath.dirname(image), []).append(image)
    labelled: dict[str, list[str]] = {}
    for folder, images in by_folder.items():
        if label := next((files.labels[image] for image in images if image in files.labels), None):
            labelled[posixpath.dirname(files.name(label)) + "/" + files.name(folder)] = images
    _, images = choose_by_folder(labelled, wanted, files.root)
    folders = listing(f"{files.name(posixpath.dirname(image)) or '.'}/" for image in images)
    return images, f"the images in {folders}"


class _Places:
    """Finds what a path means. Many name places on the exporting machine: `C:/sets/mine/images/train`."""

    def __init__(self, files: YoloFiles, base: str) -> None:
        self.files = files
        self.base = base
        self.roots = list(dict.fromkeys([files.root, *(store.root for store in files.finder.stores)]))
        self.known: dict[str, str] = {}  # each file and folder, by its path without regard to case
        for path in files.places:
            while _key(path) not in self.known:
                self.known[_key(path)] = path
                path = posixpath.dirname(path)
        self.by_stem = {_key(posixpath.splitext(image)[0]): image for image in files.images}

    def members(self, entry: str) -> dict[str, Claim] | None:
        """The images in a folder or a list, or the one that is named. None if nothing is there."""
        written = posixpath.join(self.base, entry)
        place, claim = self._find(written, [self.files.root])
        if place is None and not entry.strip("./"):  # the dataset's own folder, wherever `path` says it was
            place = self.files.root
        if place is None:
            return None
        if place not in self.files.places:
            return dict.fromkeys(self.files.images_below(place), claim)
        if is_image_name(place):
            return {place: claim}
        members = {}
        for number, line in enumerate(self.files.text(place).replace("\\", "/").splitlines(), 1):
            if line := line.strip():
                if not is_image_name(line) and not self._find(line, [posixpath.dirname(place)])[0]:
                    raise UserError(f"{self.files.address(place)}, line {number}: '{line[:80]}' is no image")
                image, claim = self._find(line, [posixpath.dirname(place), self.files.root])
                members[image or f"{self.files.root}/{line.lstrip('./')}"] = claim
        return members

    def _find(self, written: str, starts: list[str]) -> tuple[str | None, Claim]:
        """As written from each start, and otherwise by the longest ending that is here."""
        for start in starts:
            if place := self._existing(posixpath.normpath(posixpath.join(start, written))):
                return place, Claim(written, EXACT)
        parts = [part for part in written.split("/") if part not in ("", ".", "..")]
        for first in range(len(parts)):
            for root in (*starts, *self.roots):
                if place := self._existing("/".join([root, *parts[first:]])):
                    return place, Claim(written, shared_ending(written, place))
        for root in self.roots:
            if shared_ending(written, root):
                return root, Claim(written, shared_ending(written, root))
        return None, Claim(written, 0)

    def _existing(self, path: str) -> str | None:
        if path in self.files.places:
            return path
        stem = posixpath.splitext(path)[0] if is_image_name(path) else path
        return self.known.get(_key(path)) or self.by_stem.get(_key(stem))


def _key(path: str) -> str:
    return "/".join(path_parts(path))
