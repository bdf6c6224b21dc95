"""Label Studio's own JSON, whole or minimal. Boxes are left as fractions of the image, as YOLO's are."""

import math
import posixpath
from typing import Any

import msgspec

from ovd_manifests.errors import UserError
from ovd_manifests.images import is_image_name
from ovd_manifests.records import Box, ImageRecord, ObjectRecord
from ovd_manifests.skipped import Skip
from ovd_pipeline.datasets.geometry import Point, enclose_ellipse, enclose_points, scale_box
from ovd_pipeline.datasets.source import (
    EARLIER_ANNOTATION,
    NO_BOX,
    NOT_A_REGION,
    Id,
    Source,
    collect_classes,
    id_text,
    read_json,
)
from ovd_pipeline.datasets.splits import coco_split


class _Value(msgspec.Struct, rename={"radius_x": "radiusX", "radius_y": "radiusY"}):
    """Lengths are percentages of the image's sides."""

    x: float | None = None
    y: float | None = None
    width: float | None = None
    height: float | None = None
    radius_x: float | None = None
    radius_y: float | None = None
    rotation: float = 0  # degrees clockwise, about x and y
    points: list[Point] = []


class _Result(msgspec.Struct):
    value: dict[str, Any] = {}
    id: str | None = None  # a region's shape and its labels may be two results with one id
    original_width: float | None = None
    original_height: float | None = None
    item_index: int | None = None


class _Annotation(msgspec.Struct):
    result: list[_Result] = []
    was_cancelled: bool = False
    ground_truth: bool = False


class _Task(msgspec.Struct):
    data: dict[str, Any]
    id: Id | None = None
    annotations: list[_Annotation] = []
    predictions: list[_Annotation | int] = []  # an export may give only their ids


def read_label_studio(path: str) -> Source:
    """Predictions are read only where no task has an annotation, as in a file of pre-labels."""
    tasks = [
        _task(raw, f"{path}, task {n}") for n, raw in enumerate(read_json(path, list[dict[str, Any]]), 1)
    ]
    is_labelled = any(task.annotations for task in tasks)
    images: dict[str, ImageRecord] = {}
    left_out: list[Skip] = []
    for number, task in enumerate(tasks, 1):
        image_id = id_text(number if task.id is None else task.id)
        where = f"{path}, task {number}"
        file_name = _image_name(task, where)
        offered = task.annotations if is_labelled else task.predictions
        done = [each for each in offered if isinstance(each, _Annotation) and not each.was_cancelled]
        if not done:  # which does not make it a picture of nothing
            left_out.append(Skip(image_id, None, "not labelled", file_name))
            continue
        if image_id in images:
            raise UserError(f"{where} repeats an earlier task: export as JSON, and not as JSON-MIN")
        *others, chosen = sorted(done, key=lambda each: each.ground_truth)
        for other in others:
            objects = _objects(other, image_id, where, [])
            left_out += [Skip(image_id, item.id, EARLIER_ANNOTATION, item.names[0]) for item in objects]
        images[image_id] = ImageRecord(image_id, file_name, 0, 0, _objects(chosen, image_id, where, left_out))
    records = list(images.values())
    return Source(
        iter(records),
        collect_classes(records),
        tuple(left_out),
        split=coco_split(path),
        split_from=posixpath.basename(path),
        applies_exif=True,
    )


def _task(raw: dict[str, Any], where: str) -> _Task:
    if "data" not in raw:  # the minimal form has a task's data and its regions side by side
        lists = [each for each in raw.values() if isinstance(each, list)]
        results = [
            {**region, "value": region} for each in lists for region in each if isinstance(region, dict)
        ]
        annotations = [{"result": results}] if results or "annotation_id" in raw else []
        raw = {"id": raw.get("id"), "data": raw, "annotations": annotations}
    try:
        return msgspec.convert(raw, _Task, strict=False)
    except msgspec.ValidationError as error:
        raise UserError(f"{where} is not a Label Studio task: {error}") from None


def _image_name(task: _Task, where: str) -> str:
    """A signed URL loses its query."""
    texts = {key: text for key, text in task.data.items() if isinstance(text, str)}
    names = {key: text if "?d=" in text else text.partition("?")[0] for key, text in texts.items()}
    images = [names["image"]] if "image" in names else list(filter(is_image_name, names.values()))
    if len(images) != 1:
        raise UserError(f"{where} names {len(images)} images; a Label Studio task must name one")
    return images[0]


def _objects(annotation: _Annotation, image_id: str, where: str, left_out: list[Skip]) -> list[ObjectRecord]:
    regions: dict[object, _Result] = {}
    for number, result in enumerate(annotation.result):
        if result.value.keys() & {"x", "points", "rle"}:  # and not a choice or text about the whole image
            regions.setdefault(result.id or number, result).value.update(result.value)
    objects = []
    for number, region in enumerate(regions.values(), 1):
        lists = [
            each for key, each in region.value.items() if key.endswith("labels") and isinstance(each, list)
        ]
        labels = [str(label) for each in lists for label in each] or [""]
        box = _box(region, f"{where}, region {number}")
        for label in dict.fromkeys(labels):
            if box is None:
                left_out.append(Skip(image_id, f"{image_id}-{number}", NOT_A_REGION, label))
            else:
                objects.append(ObjectRecord(f"{image_id}-{number}", [label], [], box))
    return objects


def _box(region: _Result, where: str) -> Box | None:
    try:
        value = msgspec.convert(region.value, _Value, strict=False)
    except msgspec.ValidationError as error:
        raise UserError(f"{where}: {error}") from None
    if region.item_index:
        raise UserError(f"{where} is on one of several images; a Label Studio task must name one")
    if value.points:
        return scale_box(enclose_points(value.points), 0.01, 0.01)
    if any(region.value.get(key, 0) is None for key in ("x", "y", "width", "height")):
        return NO_BOX
    if value.x is None or value.y is None:
        return None
    if value.rotation and not (region.original_width and region.original_height):
        raise UserError(f"{where} has a rotation, but no original_width and original_height")
    # A turn keeps lengths in pixels, and not in percentages.
    width, height = region.original_width or 100, region.original_height or 100
    x, y = value.x * width / 100, value.y * height / 100
    if value.radius_x is not None and value.radius_y is not None:
        radii = value.radius_x * width / 100, value.radius_y * height / 100
        box = enclose_ellipse((x, y), radii, value.rotation)
    elif value.width is not None and value.height is not None:
        across, down = value.width * width / 100, value.height * height / 100
        cos, sin = math.cos(math.radians(value.rotation)), math.sin(math.radians(value.rotation))
        corners = [(right, below) for right in (0, across) for below in (0, down)]
        box = enclose_points([(x + a * cos - b * sin, y + a * sin + b * cos) for a, b in corners])
    else:
        return None
    return scale_box(box, 1 / width, 1 / height)
