"""A YOLO dataset's files, and which label file belongs to which image."""

import posixpath
import re
from bisect import bisect_left
from collections.abc import Iterator

from ovd_manifests.errors import UserError
from ovd_manifests.images import is_image_name
from ovd_manifests.store import Store
from ovd_manifests.walking import walk
from ovd_pipeline.datasets.formats.yolo_config import is_class_list, labels_twin
from ovd_pipeline.datasets.image_files import AMBIGUOUS, MISSING, ImageFile, ImageFinder
from ovd_pipeline.datasets.source import read_text

_DRAWN = re.compile(r"(-inspect/preview-\d+|\.boxes)\.jpg$")  # by `inspect` and `detect`, run in the export
_BOX_LINE = re.compile(rb"(\xef\xbb\xbf)?\s*\d+(\.0*)?([ \t,]+[-+.\deE]+){4,}\s*")


class YoloFiles:
    """Every file below the dataset's folders, by its whole path."""

    def __init__(self, root: str, finder: ImageFinder) -> None:
        self.root = Store(root).root
        self.finder = finder
        self.places: dict[str, tuple[int, str]] = {}  # each file's folder in the finder, and its name there
        self._guests: dict[str, str] = {}  # the real paths of images from --images, and their paths here
        self._gather()
        self.labels: dict[str, str] = {}  # by their images
        self._pair_by_convention()
        self._pair_by_ending()
        self.images = sorted(
            path
            for path in self.places
            if is_image_name(path) and (path in self.labels or not _DRAWN.search(path))
        )

    def address(self, path: str) -> str:
        index, name = self.places[path]
        return self.finder.stores[index].address(name)

    def name(self, path: str) -> str:
        """Within the dataset. A folder beside it is named from where their paths part."""
        return path.removeprefix(posixpath.commonpath([self.root, path])).lstrip("/")

    def image_file(self, path: str) -> ImageFile | str:
        return self.finder.find_in(*self.places[path]) if path in self.places else MISSING

    def images_below(self, folder: str) -> list[str]:
        start, stop = (bisect_left(self.images, folder + mark) for mark in "/0")  # "0" sorts just after "/"
        return self.images[start:stop]

    def read(self, path: str) -> bytes:
        return Store(self.address(path)).read("")

    def text(self, path: str) -> str:
        return read_text(self.address(path))

    def class_lists(self) -> set[str]:
        return set(filter(is_class_list, self.places)) - set(self.labels.values())

    def spare_labels(self) -> list[str]:
        """Text files that belong to no image."""
        paired = set(self.labels.values())
        return sorted(
            path
            for path in self.places
            if path.lower().endswith(".txt") and path not in paired and not is_class_list(path)
        )

    def box_lines(self, path: str) -> Iterator[int]:
        """The numbers of the lines that hold a box, in a file that may be any text."""
        lines = self.read(path).splitlines()
        return (number for number, line in enumerate(lines, 1) if _BOX_LINE.fullmatch(line))

    def _gather(self) -> None:
        """Where the export has no images, those of further folders stand in for its `images`."""
        stores = sorted(enumerate(self.finder.stores), key=lambda each: each[1].root != self.root)
        for index, store in stores:
            for name, _ in walk(store):
                self.places.setdefault(posixpath.join(store.root, name), (index, name))
        own = [path for path in self.places if path.startswith(f"{self.root}/")]
        if any(path.endswith(".txt") and not is_class_list(path) for path in own) and not any(
            is_image_name(path) and not _DRAWN.search(path) for path in own
        ):
            for path in [path for path in self.places if is_image_name(path) and not self._usual_label(path)]:
                self._move(path, f"{self.root}/images/{self.places[path][1]}")

    def _move(self, path: str, new_path: str) -> None:
        if new_path not in self.places:
            index, name = self.places[new_path] = self.places.pop(path)
            self._guests[self.finder.stores[index].path(name)] = new_path

    def _usual_label(self, image: str) -> str | None:
        beside = posixpath.splitext(image)[0] + ".txt"
        return next((path for path in (labels_twin(beside), beside) if path in self.places), None)

    def _pair_by_convention(self) -> None:
        for path in filter(is_image_name, self.places):
            label = self._usual_label(path)
            if label and (not is_class_list(label) or self._holds_only_boxes(label)):  # of a labels.jpg
                self.labels[path] = label

    def _holds_only_boxes(self, path: str) -> bool:
        return all(_BOX_LINE.fullmatch(line) for line in self.read(path).strip().splitlines())

    def _pair_by_ending(self) -> None:
        """Other label files find their images as names in annotations do, unless their folders are taken."""
        usual = {(posixpath.dirname(image), posixpath.dirname(label)) for image, label in self.labels.items()}
        taken = {folder for pair in usual for folder in pair}
        for label in self.spare_labels():
            found = self.finder.find(self.name(label)[:-4] + ".jpg")
            if found == AMBIGUOUS and posixpath.dirname(label) not in taken and any(self.box_lines(label)):
                raise UserError(
                    f"several images could belong to {self.address(label)}: put it beside its own"
                )
            if isinstance(found, str):
                continue
            real = self.finder.path_of(found)
            image = self._guests.get(real, real)
            folders = posixpath.dirname(image), posixpath.dirname(label)
            if folders not in usual and not taken.isdisjoint(folders):
                continue
            if image in self.labels and folders in usual:
                continue  # its own image is missing
            if image in self.labels:
                both = f"{self.address(self.labels[image])} and {self.address(label)}"
                raise UserError(f"{both} could both belong to the image {found.name}: remove one")
            if real in self._guests:  # to where the dataset's splits expect it
                stem = "/images/".join(label[:-4].rsplit("/labels/", 1))
                self._move(image, stem + posixpath.splitext(image)[1])
                image = self._guests[real]
            self.labels[image] = label
