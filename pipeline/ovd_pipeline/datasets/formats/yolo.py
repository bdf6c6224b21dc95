"""YOLO and Darknet: a text file of boxes for each image, with a data.yaml or a list of classes.

Boxes are left as fractions of the image, whose size is known only once it is decoded.
"""

import posixpath
from collections.abc import Collection, Iterator
from functools import cache
from pathlib import PurePosixPath

from ovd_manifests.classes import ClassRecord
from ovd_manifests.errors import UserError
from ovd_manifests.records import ImageRecord, ObjectRecord
from ovd_manifests.skipped import Skip
from ovd_manifests.store import Store
from ovd_pipeline.datasets.formats.yolo_config import (
    Classes,
    read_class_list,
    read_config,
    yolo_root,
)
from ovd_pipeline.datasets.formats.yolo_files import YoloFiles
from ovd_pipeline.datasets.formats.yolo_lines import Line, box_reader, read_label_lines
from ovd_pipeline.datasets.formats.yolo_splits import split_images
from ovd_pipeline.datasets.image_files import MISSING, ImageFinder
from ovd_pipeline.datasets.source import Source


def read_yolo(path: str, split: str | None, finder: ImageFinder, named: Collection[str] = ()) -> Source:
    """`named` are the labels that the settings give phrases, which can stand in for a list of classes."""
    config = read_config(path)
    files = YoloFiles(yolo_root(path), finder)
    _require_pairs(files, path)
    images, split_from = split_images(files, config, split, path)
    lines = {
        image: list(read_label_lines(files.address(files.labels[image])))
        for image in images
        if image in files.labels
    }
    if not images:
        raise UserError(f"{path}: the split has no images ({split_from})")
    if not lines:
        raise UserError(f"{path}: none of the {len(images):,} images in {split_from} has a label file")
    classes = _ClassLists(files, config.classes, path, named)
    box_of = box_reader([line for each in lines.values() for line in each], config.keypoint_numbers)
    paths = {files.name(image): image for image in images}

    def records() -> Iterator[ImageRecord]:
        for name, image in paths.items():
            record = ImageRecord(name, name, 0, 0, [])
            for line in lines.get(image, ()):
                row = classes.row_of(line, files.labels[image], image)
                label = classes.records[row].name
                record.objects.append(ObjectRecord(f"{name}:{line.number}", [label], [row], box_of(line)))
            yield record

    return Source(
        records(),
        [ClassRecord(each.id, each.name, each.name) for each in classes.records],
        tuple(_boxes_without_images(files, {posixpath.dirname(files.labels[image]) for image in lines})),
        split_from=split_from,
        applies_exif=True,  # as OpenCV does, with which YOLO's trainers read images
        find_file=lambda record: files.image_file(paths[record.id]),
    )


class _ClassLists:
    """A label file's numbers count in the list nearest to it. Lists are joined by their labels."""

    def __init__(self, files: YoloFiles, declared: Classes, path: str, named: Collection[str]) -> None:
        self.files = files
        self.lists: dict[str, Classes] = {}  # by folder
        given = Store(path).root
        for each in sorted(files.class_lists(), key=lambda p: (p != given, p.count("/"), p)):
            folder = posixpath.dirname(each)
            classes = read_class_list(files.address(each))
            if declared and folder == files.root:
                continue
            if declared and not set(classes.values()) <= set(declared.values()):
                raise UserError(f"{files.address(each)} has other classes than {path}: remove or mend it")
            if self.lists.setdefault(folder, classes) != classes and posixpath.dirname(given) != folder:
                raise UserError(f"{files.address(each)} disagrees with another list of classes beside it")
        numbers = {label: label for label in sorted(filter(str.isdigit, named), key=int)}
        self.has_list = bool(declared or self.lists)
        self.main = declared or next(iter(self.lists.values()), numbers)
        self.records = [ClassRecord(key, label, label) for key, label in self.main.items()]
        self._main_rows = {key: row for row, key in enumerate(self.main)}
        self._rows = {label: row for row, label in enumerate(self.main.values())}
        for label in (label for classes in self.lists.values() for label in classes.values()):
            if self._rows.setdefault(label, len(self.records)) == len(self.records):
                self.records.append(ClassRecord(str(len(self.records)), label, label))
        self._nearest = cache(self._nearest_list)

    def row_of(self, line: Line, label_file: str, image: str) -> int:
        classes = self._nearest(posixpath.dirname(label_file), posixpath.dirname(image))
        if line.key not in classes and self.has_list:
            raise UserError(f"{line.place}: class {line.key} is not among the {len(classes)} names")
        if line.key not in classes:
            raise UserError(
                f"{line.place}: class {line.key} has no name. Add a classes.txt with a name a line, "
                f"or give each with --set names.{line.key}=PHRASE"
            )
        return self._main_rows[line.key] if classes is self.main else self._rows[classes[line.key]]

    def _nearest_list(self, *folders: str) -> Classes:
        above = [str(each) for folder in folders for each in PurePosixPath(folder, "file").parents]
        nearest = max((each for each in above if each in self.lists), key=len, default=None)
        return self.main if nearest is None else self.lists[nearest]


def _require_pairs(files: YoloFiles, path: str) -> None:
    if not files.images:
        raise UserError(f"{path} has labels but no images: give their folder with --images DIR")
    if not files.labels:
        label = next((each for each in files.spare_labels() if any(files.box_lines(each))), None)
        example = f"; a label file is {files.name(label)}" if label else ""
        raise UserError(
            f"{path}: none of the {len(files.images):,} images has a label file of its name. "
            f"An image is {files.places[files.images[0]][1]}{example}"
        )


def _boxes_without_images(files: YoloFiles, label_folders: set[str]) -> Iterator[Skip]:
    for path in files.spare_labels():
        if posixpath.dirname(path) in label_folders:
            name = files.name(path)
            yield from (Skip(name, f"{name}:{number}", MISSING) for number in files.box_lines(path))
