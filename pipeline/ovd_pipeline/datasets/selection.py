"""Which images and objects of a source are kept, under what names, and why the others are not."""

import math
from functools import cache

from ovd_corpus.names import phrase
from ovd_manifests.classes import ClassRecord
from ovd_manifests.errors import UserError
from ovd_manifests.records import ImageRecord, ObjectRecord
from ovd_manifests.skipped import Skip, skip_image
from ovd_pipeline.datasets.geometry import overlapping_pairs, with_positive_sides
from ovd_pipeline.datasets.rare_names import NameFilter, read_lvis_validation
from ovd_pipeline.datasets.source import read_text
from ovd_pipeline.datasets.spec import Spec

MAX_NAME_LENGTH = 300
MAX_OBJECTS_PER_IMAGE = 20_000


class Selector:
    def __init__(self, spec: Spec, source_classes: list[ClassRecord] | None, keep_crowds: bool) -> None:
        self.spec = spec
        self.keep_crowds = keep_crowds
        self.classes: list[ClassRecord] = []
        self.skips: list[Skip] = []
        self._filters: dict[str, NameFilter] = {}
        self._validation_images: set[str] = set()
        self._read_held_out()
        self._phrase = cache(self._checked_phrase)
        self._leak = cache(lambda name: next((r for r, f in self._filters.items() if f.matches(name)), None))

        self._is_open = source_classes is None
        self._rows: dict[str, int] = {}  # for an open vocabulary
        self._fates: list[int | str] = []  # for each source class: its row, or why it has none
        self._adopt_classes(source_classes or [])

    def select(self, image: ImageRecord) -> bool:
        """Reduce the image to the objects that are kept, and say whether it is kept itself."""
        if len(image.objects) > MAX_OBJECTS_PER_IMAGE:
            raise UserError(
                f"image {image.id} has {len(image.objects):,} objects; the limit is {MAX_OBJECTS_PER_IMAGE:,}"
            )
        _make_ids_unique(image)
        if image.coco_id in self._validation_images:
            self.skips += skip_image(image, "LVIS validation image")
            return False
        objects = [item for item in image.objects if self._keep(image, item, self._name_and_check(item))]
        if self.spec.merge_iou and len(objects) > 1:
            objects = self._merge(image, objects, self.spec.merge_iou)
        if self._filters:
            objects = [
                item
                for item in objects
                if self._keep(image, item, next(filter(None, map(self._leak, item.names)), None))
            ]
        image.objects = objects
        if self.spec.remove_empty_images and not objects:
            self.skips += skip_image(image, "no objects left")
            return False
        return True

    def number_classes(self, image: ImageRecord) -> None:
        """Point a kept image at rows of `classes`, which grows if the vocabulary is open."""
        if self._is_open:
            for item in image.objects:
                item.classes = [self._rows[n] if n in self._rows else self._add_class(n) for n in item.names]
        false_texts = [item.negative_classes for item in image.objects if item.negative_classes]
        for rows in (image.negative_classes, image.not_exhaustive_classes, *false_texts):
            rows[:] = [fate for row in rows if isinstance(fate := self._fates[row], int)]

    def _read_held_out(self) -> None:
        spec = self.spec
        base_names = list[str]()
        if spec.lvis_val:
            self._validation_images, rare_names, base_names = read_lvis_validation(spec.lvis_val)
            self._filters["LVIS-rare name"] = NameFilter(
                rare_names, base_names, spec.keep_names, spec.name_match
            )
        listed = read_text(spec.exclude_names_file).splitlines() if spec.exclude_names_file else []
        if spec.exclude_names or listed:
            self._filters["excluded name"] = NameFilter(
                spec.exclude_names + listed, base_names, spec.keep_names, spec.name_match
            )

    def _adopt_classes(self, records: list[ClassRecord]) -> None:
        spec = self.spec
        labels = {record.source_name for record in records}
        named = {*spec.names, *spec.base_classes, *spec.novel_classes}
        # In these formats a split knows only the classes that it has.
        is_partial = spec.format in ("voc", "labelme", "label_studio") and named & labels
        if not self._is_open and not is_partial and (unknown := sorted(named - labels)):
            raise UserError(
                f"the settings name the class '{unknown[0]}', which {spec.annotations} does not have; "
                f"its classes include {', '.join(sorted(labels)[:20])}"
            )
        if self._is_open and (spec.base_classes or spec.novel_classes):
            raise UserError("this dataset has no list of classes: use exclude_names instead of novel_classes")
        rows: dict[tuple[str, bool], int] = {}  # no detector could tell two classes of one name apart
        for record in records:
            record.name = spec.names.get(record.source_name, record.name)
            if spec.benchmark != "fg_ovd" or not phrase(record.name):  # its texts are the queries, as written
                record.name = self._phrase(record.name)
            record.novel = record.novel or record.source_name in spec.novel_classes
            if not record.name:
                self._fates.append("blank name")
            elif spec.base_classes and not record.novel and record.source_name not in spec.base_classes:
                self._fates.append("class outside the benchmark")
            elif (record.name, record.novel) in rows and spec.benchmark != "fg_ovd":
                self._fates.append(rows[record.name, record.novel])
            else:
                rows[record.name, record.novel] = len(self.classes)
                self._fates.append(len(self.classes))
                self.classes.append(record)
        if spec.remove_novel and not any(record.novel for record in self.classes):
            raise UserError(
                f"remove_novel is set, but no class of {spec.annotations} is rare or listed as novel"
            )

    def _checked_phrase(self, label: str) -> str:
        if len(label) > MAX_NAME_LENGTH:
            raise UserError(
                f"the name '{label[:40]}...' has over {MAX_NAME_LENGTH} characters, which is the limit"
            )
        return phrase(self.spec.names.get(label, label)).lower() if self._is_open else phrase(label)

    def _add_class(self, name: str) -> int:
        self._rows[name] = len(self.classes)
        self.classes.append(ClassRecord(name, name, name))
        return self._rows[name]

    def _name_and_check(self, item: ObjectRecord) -> str | None:
        """Give the object its phrases, and return the reason to leave it out, if any."""
        if self._is_open:
            item.names = [name for name in dict.fromkeys(map(self._phrase, item.names)) if name]
            if not item.names:
                return "blank name"
        else:
            fate = self._fates[item.classes[0]]
            if isinstance(fate, str):
                return fate
            item.names = [self.classes[fate].name]
            item.classes = [fate]
            if self.spec.remove_novel and self.classes[fate].novel:
                return "novel class"
        if min(item.bbox[2:]) < 0:
            item.bbox = with_positive_sides(item.bbox)
        x, y, width, height = item.bbox
        if not (width > 0 and height > 0 and math.isfinite(x + y + width + height)):
            return "degenerate box"
        return "crowd" if item.crowd and not self.keep_crowds else None

    def _keep(self, image: ImageRecord, item: ObjectRecord, reason: str | None) -> bool:
        if reason:
            self.skips.append(Skip(image.id, item.id, reason, item.names[0] if item.names else None))
        return not reason

    def _merge(self, image: ImageRecord, objects: list[ObjectRecord], threshold: float) -> list[ObjectRecord]:
        """A box that repeats an earlier one gives it its names."""
        merged: set[int] = set()
        for later, earlier in overlapping_pairs([item.bbox for item in objects], threshold):
            first = objects[earlier]
            repeat = objects[later]
            if not {later, earlier} & merged and not first.crowd and not repeat.crowd:
                merged.add(later)
                first.names = list(dict.fromkeys(first.names + repeat.names))
                first.classes = list(dict.fromkeys(first.classes + repeat.classes))
                self._keep(image, repeat, next(filter(None, map(self._leak, repeat.names)), "duplicate box"))
        return [item for index, item in enumerate(objects) if index not in merged]


def _make_ids_unique(image: ImageRecord) -> None:
    """Some files number every annotation alike. A repeat within an image gets its position: `7#2`."""
    if len({item.id for item in image.objects}) < len(image.objects):
        seen = set()
        for position, item in enumerate(image.objects, 1):
            while item.id in seen:
                item.id += f"#{position}"
            seen.add(item.id)
