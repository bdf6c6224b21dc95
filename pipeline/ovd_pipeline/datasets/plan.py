"""The plan: every kept image with its objects and its file, in a fixed order that units of work index."""

import hashlib
import math
import os
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from itertools import islice
from typing import NamedTuple

import msgspec

from ovd_manifests.classes import ClassRecord
from ovd_manifests.errors import UserError
from ovd_manifests.manifest import Benchmark
from ovd_manifests.records import ImageRecord
from ovd_manifests.skipped import Skip, skip_image
from ovd_pipeline.datasets.image_files import AMBIGUOUS, ImageFile, ImageFinder, doubtful_names
from ovd_pipeline.datasets.losses import require_images, require_objects
from ovd_pipeline.datasets.reading import read_source
from ovd_pipeline.datasets.selection import Selector
from ovd_pipeline.datasets.spec import Spec
from ovd_pipeline.datasets.survey import SURVEYED, Survey, looks_turned, survey

MAX_SHARD_IMAGE_BYTES = 256 << 20
_RECORD = msgspec.json.Decoder(ImageRecord)


class PlannedImage(NamedTuple):
    number: int
    record: ImageRecord
    file: ImageFile


@dataclass
class Plan:
    classes: list[ClassRecord]
    skips: list[Skip]
    benchmark: Benchmark | None = None  # the settings', or else what the annotations tell
    split_from: str = ""  # the files that say which images are in the split
    with_captions: bool = False  # then crowds are kept for evaluation, but are not among the numbered objects
    survey: Survey = field(default_factory=Survey)
    input_images: int = 0
    input_objects: int = 0
    records: list[bytes] = field(default_factory=list)  # as JSON, a fraction of the size of objects
    files: list[ImageFile] = field(default_factory=list)
    first_objects: list[int] = field(default_factory=lambda: [0])  # of each image, and then the total

    @property
    def objects(self) -> int:
        return self.first_objects[-1]

    def image(self, number: int) -> PlannedImage:
        return PlannedImage(number, _RECORD.decode(self.records[number]), self.files[number])

    def add(self, record: ImageRecord, file: ImageFile) -> None:
        try:
            self.records.append(msgspec.json.encode(record))
            file.name.encode()
        except UnicodeEncodeError:
            name = os.fsencode(file.name).decode(errors="backslashreplace")
            raise UserError(f"the name of the file {name} is not UTF-8: rename it") from None
        self.files.append(file)
        crowds = sum(item.crowd for item in record.objects) if self.with_captions else 0
        self.first_objects.append(self.objects + len(record.objects) - crowds)

    def revise(self, reason_to_skip: Callable[[PlannedImage], str | None]) -> None:
        """Keep only the images for which there is no reason to skip them. The function may change them."""
        before = replace(self)
        self.records = []
        self.files = []
        self.first_objects = [0]
        for image in map(before.image, range(len(before.files))):
            if reason := reason_to_skip(image):
                self.skips += skip_image(image.record, reason)
            else:
                self.add(image.record, image.file)

    def fingerprints(self) -> dict[str, str]:
        """Of what was read rather than of the files, so that moving or reformatting them changes nothing."""
        annotations = hashlib.sha256(msgspec.json.encode([self.classes, self.skips]))
        for record in self.records:
            annotations.update(record)
        sizes = hashlib.sha256(msgspec.json.encode([file.size for file in self.files]))
        if self.survey.corrects_many:  # the same records then give other boxes
            annotations.update(msgspec.json.encode(self.survey.framing))
        return {"annotations": annotations.hexdigest(), "images": sizes.hexdigest()}

    def locations(self) -> str:
        """A short digest of where the image files were found."""
        return hashlib.sha256(repr(self.files).encode()).hexdigest()[:16]

    def shard_starts(self, max_images: int, max_objects: int) -> list[int]:
        """The first image of each shard, and then the number of images. A limit of 0 is none."""
        starts = [0]
        size = 0
        for number, file in enumerate(self.files):
            objects = self.first_objects[number + 1] - self.first_objects[starts[-1]]
            is_full = number - starts[-1] >= max_images or 0 < max_objects < objects
            if number and (is_full or size + file.size > MAX_SHARD_IMAGE_BYTES):
                starts.append(number)
                size = 0
            size += file.size
        return [*starts, len(self.files)]


def make_plan(spec: Spec, with_captions: bool, keep_crowds: bool = True) -> Plan:
    """Read and select, find each image's file, and check that the boxes belong to those files."""
    finder = ImageFinder(spec.images)
    source = read_source(spec, finder)
    spec = msgspec.structs.replace(spec, benchmark=spec.benchmark or source.benchmark)
    selector = Selector(spec, source.classes, keep_crowds)
    plan = Plan(selector.classes, selector.skips, spec.benchmark, source.split_from, with_captions)
    ids: set[str] = set()
    turned: list[tuple[ImageRecord, ImageFile]] = []
    for image in islice(source.images, spec.limit):
        if image.id in ids:
            raise UserError(f"{spec.annotations} has two images with the id {image.id}")
        ids.add(image.id)
        plan.input_images += 1
        plan.input_objects += len(image.objects)
        if not selector.select(image):
            continue
        file = source.find_file(image) if source.find_file else finder.find(image.file_name, source.split)
        if isinstance(file, str):
            plan.skips += skip_image(image, file)
            continue
        selector.number_classes(image)
        plan.add(image, file)
        if len(turned) < SURVEYED and looks_turned(image):
            turned.append((image, file))
    for skip in source.left_out:
        if not spec.limit or skip.image_id in ids:
            plan.skips.append(skip)
            plan.input_images += skip.object_id is None
            plan.input_objects += skip.object_id is not None

    if spec.format != "webdataset":  # whose images share files
        _skip_namesakes(plan, finder)
    require_images(spec, plan.skips, len(plan.files), finder)
    if spec.has_image_captions:
        _keep_images_with_concepts(spec, plan)
        return plan
    require_objects(plan.skips, plan.objects, spec.max_lost)
    if not spec.has_fractions:
        _require_pixels(spec, plan)
    spread = map(plan.image, range(0, len(plan.files), math.ceil(len(plan.files) / SURVEYED)))
    plan.survey = survey(spec, [(each.record, each.file) for each in spread], turned, source.applies_exif)
    return plan


def _skip_namesakes(plan: Plan, finder: ImageFinder) -> None:
    """`cam1/a.jpg` and `cam2/a.jpg` cannot both be the one `a.jpg` that is there."""
    paths = [finder.path_of(file) for file in plan.files]
    names: dict[str, list[str]] = {path: [] for path, count in Counter(paths).items() if count > 1}
    for number, path in enumerate(paths):
        if path in names:
            names[path].append(plan.image(number).record.file_name)
    if doubtful := {name for path, each in names.items() for name in doubtful_names(each, path)}:
        plan.revise(lambda image: AMBIGUOUS if image.record.file_name in doubtful else None)


def _keep_images_with_concepts(spec: Spec, plan: Plan) -> None:
    """Make the captions' own vocabulary the plan's classes, and give each image those that it mentions."""
    from ovd_corpus.caption_concepts import match_concepts  # loads the tagger

    captions = (_RECORD.decode(record).captions for record in plan.records)
    names, concepts = match_concepts(captions, spec.frequency_above)
    if not names:
        raise UserError(
            f"no noun is frequent enough in the captions of {spec.annotations}: "
            "check that it has English captions, or lower --set frequency_above"
        )
    plan.classes = [ClassRecord(name, name, name) for name in names]
    rows = iter(concepts)

    def give_concepts(image: PlannedImage) -> str | None:
        image.record.concepts = next(rows)
        if image.record.concepts:
            return None
        return "no concept in its captions" if image.record.captions else "no caption"

    plan.revise(give_concepts)


def _require_pixels(spec: Spec, plan: Plan) -> None:
    boxes = (item.bbox for record in plan.records for item in _RECORD.decode(record).objects)
    if plan.objects and all(max(box) <= 1 for box in boxes):
        raise UserError(f"the boxes in {spec.annotations} are fractions of their images, and not in pixels")
