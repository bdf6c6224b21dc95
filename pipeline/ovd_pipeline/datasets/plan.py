"""The plan: every kept image with its objects and its file, in a fixed order that units of work index."""

import hashlib
from collections import Counter
from dataclasses import dataclass, field
from itertools import islice
from typing import NamedTuple

import msgspec

from ovd_manifests.classes import ClassRecord
from ovd_manifests.errors import UserError
from ovd_manifests.manifest import Benchmark
from ovd_manifests.records import ImageRecord
from ovd_manifests.skipped import Skip, skip_image
from ovd_pipeline.datasets.coco import read_coco
from ovd_pipeline.datasets.coco_captions import read_coco_captions
from ovd_pipeline.datasets.image_files import ImageFile, ImageFinder
from ovd_pipeline.datasets.img2dataset import NOT_DOWNLOADED, Downloads
from ovd_pipeline.datasets.selection import Selector
from ovd_pipeline.datasets.source import Source
from ovd_pipeline.datasets.spec import Spec
from ovd_pipeline.datasets.splits import coco_split
from ovd_pipeline.datasets.visual_genome import read_visual_genome
from ovd_pipeline.datasets.voc import read_voc
from ovd_pipeline.datasets.yolo import read_yolo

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

    def fingerprints(self) -> dict[str, str]:
        """Of what was read rather than of the files, so that moving or reformatting them changes nothing."""
        annotations = hashlib.sha256(msgspec.json.encode([self.classes, self.skips]))
        for record in self.records:
            annotations.update(record)
        sizes = hashlib.sha256(msgspec.json.encode([file.size for file in self.files]))
        return {"annotations": annotations.hexdigest(), "images": sizes.hexdigest()}

    def locations(self) -> str:
        """A short digest of where the image files were found."""
        return hashlib.sha256(repr(self.files).encode()).hexdigest()[:16]

    def shard_starts(self, max_images: int, max_objects: int) -> list[int]:
        """The first image of each shard, and then the number of images. A limit of 0 is none."""
        starts, size = [0], 0
        for number, file in enumerate(self.files):
            objects = self.first_objects[number + 1] - self.first_objects[starts[-1]]
            is_full = number - starts[-1] >= max_images or 0 < max_objects < objects
            if number and (is_full or size + file.size > MAX_SHARD_IMAGE_BYTES):
                starts.append(number)
                size = 0
            size += file.size
        return [*starts, len(self.files)]


def read_source(spec: Spec) -> Source:
    if spec.format == "visual_genome":
        return read_visual_genome(spec.annotations, needs_coco_ids=bool(spec.lvis_val))
    if spec.format == "coco_captions":
        return read_coco_captions(spec.annotations)
    if spec.format == "voc":
        return read_voc(spec.annotations, spec.split)
    return (
        read_yolo(spec.annotations, spec.split, spec.images)
        if spec.format == "yolo"
        else read_coco(spec.annotations)
    )


def make_plan(spec: Spec, with_captions: bool) -> Plan:
    """Read and select, and find each image's file. No image is opened."""
    finder = ImageFinder(spec.images, coco_split(spec.annotations) if spec.format == "coco" else "")
    downloads = Downloads(spec.annotations) if spec.format == "webdataset" else None
    source = Source(downloads.images(), []) if downloads else read_source(spec)
    spec = msgspec.structs.replace(spec, benchmark=spec.benchmark or source.benchmark)
    selector = Selector(spec, source.classes, keep_crowds=not with_captions)
    plan, ids, absent = Plan(selector.classes, selector.skips, spec.benchmark), set(), []
    for image in islice(source.images, spec.limit):
        if image.id in ids:
            raise UserError(f"{spec.annotations} has two images with the id {image.id}")
        ids.add(image.id)
        plan.input_images += 1
        plan.input_objects += len(image.objects)
        if not selector.select(image):
            continue
        file = downloads.current_file if downloads else finder.find(image.file_name)
        if isinstance(file, str):
            plan.skips += skip_image(image, file)
            absent += [] if file in ("empty image", NOT_DOWNLOADED) else [(image.file_name, file)]
            continue
        selector.number_classes(image)
        plan.records.append(msgspec.json.encode(image))
        plan.files.append(file)
        plan.first_objects.append(plan.objects + len(image.objects))
    orphans = [skip for skip in source.orphans if not spec.limit or skip.image_id in ids]
    plan.skips += orphans
    plan.input_objects += len(orphans)
    _check_enough_images(spec, plan, absent, finder)
    if spec.format == "coco" and plan.objects > 2:
        _check_in_pixels(spec, plan)
    if spec.has_image_captions:
        _keep_images_with_concepts(spec, plan)
    return plan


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
    plan.classes, kept = [ClassRecord(name, name, name) for name in names], 0
    for number, rows in enumerate(concepts):
        _, image, file = plan.image(number)
        image.concepts = rows
        if not rows:
            plan.skips += skip_image(image, "no concept in its captions" if image.captions else "no caption")
            continue
        plan.records[kept], plan.files[kept] = msgspec.json.encode(image), file
        kept += 1
    del plan.records[kept:], plan.files[kept:], plan.first_objects[kept + 1 :]


def _check_in_pixels(spec: Spec, plan: Plan) -> None:
    boxes = (item.bbox for record in plan.records for item in _RECORD.decode(record).objects)
    if all(max(box) <= 1 for box in boxes):
        raise UserError(
            f"the boxes in {spec.annotations} are fractions of their images; COCO's are in pixels"
        )


def _check_enough_images(spec: Spec, plan: Plan, absent: list[tuple[str, str]], finder: ImageFinder) -> None:
    wanted = len(absent) + len(plan.files)
    # In a handful of images, one or two missing files are no sign of a wrong folder.
    if len(absent) > spec.max_missing * wanted and (len(absent) >= 5 or 2 * len(absent) > wanted):
        example, folders = finder.example(), [store.url for store in finder.stores if store.exists()]
        raise UserError(
            "\n".join(
                [
                    f"{len(absent):,} of {wanted:,} images were not found.",
                    f"  the annotations name, for example: {absent[0][0]} ({absent[0][1]})",
                    f"  a file that is there: {example}" if example else "  there are no image files",
                    f"  searched: {', '.join(dict.fromkeys(folders or spec.images))}",
                    "Give their folder with --images DIR, or go on without them with --set max_missing=1.",
                    *(["Official downloads:"] if spec.downloads else []),
                    *(f"  {address}" for address in spec.downloads),
                ]
            )
        )
    if not plan.files:
        reasons = Counter(skip.reason for skip in plan.skips if skip.object_id is None)
        raise UserError(
            f"{spec.annotations} gives no usable image" + "".join(f"; {r}: {n}" for r, n in reasons.items())
        )
