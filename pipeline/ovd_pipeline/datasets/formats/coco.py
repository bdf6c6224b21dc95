"""COCO-style JSON: COCO and LVIS themselves, and what Roboflow, CVAT and Label Studio export."""

import posixpath
import re
from collections.abc import Iterator, Set
from typing import Annotated, Any, Literal

import msgspec

from ovd_manifests.classes import ClassRecord
from ovd_manifests.errors import UserError
from ovd_manifests.records import Box, ImageRecord, ObjectRecord
from ovd_manifests.skipped import Skip
from ovd_pipeline.datasets.geometry import enclose_points, enclose_tilted
from ovd_pipeline.datasets.masks import enclose_mask
from ovd_pipeline.datasets.source import NO_BOX, Id, Source, id_text, parse_number, read_json
from ovd_pipeline.datasets.splits import coco_split

_NULL = msgspec.Raw(b"null")
_MASK = msgspec.json.Decoder(list[list[float] | float] | dict[str, Any] | None, strict=False)
# What the numbers of a `bbox` are, by detectron2's number or name for it.
_BOX_MODES = {
    **dict.fromkeys(("1", "xywh", "xywh_abs"), "size"),
    **dict.fromkeys(("0", "xyxy", "xyxy_abs"), "corners"),
}


class Category(msgspec.Struct):
    id: Id
    name: str | int | None = None
    supercategory: Any = None
    frequency: Literal["r", "c", "f"] | None = None
    synonyms: list[str] = []


class CocoImage(msgspec.Struct, gc=False):
    id: Id
    file_name: str | None = None
    coco_url: str | None = None
    width: float | None = None
    height: float | None = None
    neg_category_ids: list[Id] = []
    not_exhaustive_category_ids: list[Id] = []


class _Annotation(msgspec.Struct, gc=False):
    image_id: Id
    category_id: Id | None
    id: Id | None = None
    bbox: list[float | None] | None = None
    area: float | None = None
    iscrowd: int | bool | None = 0
    segmentation: msgspec.Raw = _NULL  # parsed an image at a time: LVIS's would fill many gigabytes
    attributes: Any = None
    bbox_mode: int | str | None = None
    bbox_format: str | None = None
    angle: float | None = None
    rotation: float | None = None
    neg_category_ids: list[Id] | None = None  # FG-OVD: texts that are false of this object


class _Images(msgspec.Struct):
    images: list[CocoImage]


class _File(_Images):
    annotations: list[_Annotation]
    categories: list[Category]
    info: Any = None


def read_coco(path: str) -> Source:
    file = read_json(path, _File)
    categories = _without_phantom_parent(file)
    rows = {id_text(category.id): row for row, category in enumerate(categories)}
    if len(rows) < len(categories):
        raise UserError(f"{path} gives two categories the same id")
    _refuse_shifted_ids(file, rows.keys(), path)
    labels = ["" if category.name is None else str(category.name) for category in categories]
    classes = [
        ClassRecord(id_text(c.id), label, label, novel=c.frequency == "r", frequency=c.frequency)
        for c, label in zip(categories, labels, strict=True)
    ]
    by_image: dict[str, list[_Annotation]] = {id_text(image.id): [] for image in file.images}
    orphans = []
    for number, annotation in enumerate(file.annotations, 1):
        annotation.id = number if annotation.id is None else annotation.id
        image_id = id_text(annotation.image_id)
        if image_id not in by_image:
            orphans.append(Skip(image_id, id_text(annotation.id), "unknown image"))
        elif annotation.category_id is None or id_text(annotation.category_id) not in rows:
            orphans.append(Skip(image_id, id_text(annotation.id), "unknown class"))
        else:
            by_image[image_id].append(annotation)

    def known(ids: list[Id]) -> list[int]:
        return [rows[text] for text in map(id_text, ids) if text in rows]

    def as_object(annotation: _Annotation) -> ObjectRecord:
        assert annotation.id is not None and annotation.category_id is not None
        row = rows[id_text(annotation.category_id)]
        mask = _mask(annotation, path)
        box = _box(annotation, mask, path)
        crowd = bool(annotation.iscrowd)
        item = ObjectRecord(id_text(annotation.id), [labels[row]], [row], box, annotation.area, crowd)
        item.segmentation = mask
        item.negative_classes = known(annotation.neg_category_ids or [])
        if len(item.negative_classes) < len(annotation.neg_category_ids or []):
            raise UserError(f"{path}: the neg_category_ids of annotation {item.id} name an unknown category")
        return item

    def images() -> Iterator[ImageRecord]:
        for image in file.images:
            yield ImageRecord(
                id=id_text(image.id),
                file_name=image.file_name or "/".join((image.coco_url or "").split("/")[-2:]),
                width=round(image.width or 0),
                height=round(image.height or 0),
                objects=[as_object(annotation) for annotation in by_image[id_text(image.id)]],
                coco_id=coco_id(image),
                negative_classes=known(image.neg_category_ids),
                not_exhaustive_classes=known(image.not_exhaustive_category_ids),
            )

    is_described = any(annotation.neg_category_ids is not None for annotation in file.annotations)
    return Source(
        images(),
        classes,
        tuple(orphans),
        "fg_ovd" if is_described else None,
        split=coco_split(path),
        split_from=posixpath.basename(path),
        applies_exif=bool(re.search(r"(?i)label.?studio", str(file.info))),
    )


def read_image_ids(path: str) -> set[str]:
    return {id_text(image.id) for image in read_json(path, _Images).images}


def coco_id(image: CocoImage) -> str | None:
    """The image's id in COCO, if it is one of COCO's."""
    match = re.search(r"(?:cocodataset|mscoco)\.org/.*?(\d+)(?:\.jpg)?$", image.coco_url or "")
    return str(int(match[1])) if match else None


def _without_phantom_parent(file: _File) -> list[Category]:
    """Roboflow adds the project's name as an unannotated category, the parent of the real ones."""
    used = {id_text(a.category_id) for a in file.annotations if a.category_id is not None}
    parents = {str(category.supercategory) for category in file.categories}
    return [
        category
        for category in file.categories
        if id_text(category.id) in used or category.supercategory != "none" or category.name not in parents
    ]


def _refuse_shifted_ids(file: _File, known: Set[str], path: str) -> None:
    """Where one list counts from 0 and the other from 1, most objects would get their neighbour's name."""
    used = {id_text(each.category_id) for each in file.annotations if each.category_id is not None}
    if used <= known or not all(map(str.isdecimal, used)):
        return
    if any({str(int(each) + shift) for each in used} <= known for shift in (-1, 1)):
        raise UserError(
            f"{path} uses the category_id {min(used - known)}, which is not among its categories, and all "
            "would fit if they were shifted by one: make both count from the same number"
        )


class _RunLengths(msgspec.Struct):
    size: Annotated[list[int], msgspec.Meta(min_length=2, max_length=2)]
    counts: str | list[Annotated[int, msgspec.Meta(ge=0)]]

    def __post_init__(self) -> None:
        if isinstance(self.counts, list) and sum(self.counts) > self.size[0] * self.size[1]:
            raise ValueError("its runs are longer than its size allows")


def _mask(annotation: _Annotation, path: str) -> Any:
    try:
        mask = _MASK.decode(annotation.segmentation)
        if mask and isinstance(mask, dict):
            mask = msgspec.to_builtins(msgspec.convert(mask, _RunLengths, strict=False))
    except msgspec.ValidationError as error:
        raise UserError(
            f"{path}: the segmentation of annotation {annotation.id} is invalid: {error}"
        ) from None
    if not isinstance(mask, list):
        return mask or None
    polygons = [part for part in mask if isinstance(part, list)] or [mask]  # some tools leave out the nesting
    return [polygon for polygon in polygons if len(polygon) >= 6] or None


def _box(annotation: _Annotation, mask: Any, path: str) -> Box:
    def refusal(problem: str) -> UserError:
        return UserError(f"{path}: annotation {annotation.id} {problem}")

    if mask and not any(annotation.bbox or ()):
        try:
            return enclose_mask(mask)
        except ValueError as error:
            raise refusal(f"has no bbox, and a damaged mask: {error}") from None
    if not annotation.bbox or None in annotation.bbox:
        return NO_BOX
    if len(annotation.bbox) != 4:
        raise refusal(f"has {len(annotation.bbox)} numbers in its bbox; COCO's are x, y, width and height")
    if annotation.angle or annotation.rotation:
        raise refusal("has an angle or rotation in an unknown unit: export upright boxes or polygons")
    x, y, third, fourth = (value or 0.0 for value in annotation.bbox)
    mode = annotation.bbox_format if annotation.bbox_mode is None else annotation.bbox_mode
    form = "size" if mode is None else _BOX_MODES.get(str(mode).lower().removeprefix("boxmode."))
    if form is None:
        raise refusal(f"has the bbox_mode or bbox_format '{mode}': export x, y, width and height in pixels")
    box = enclose_points([(x, y), (third, fourth)]) if form == "corners" else (x, y, third, fourth)
    degrees = annotation.attributes.get("rotation") if isinstance(annotation.attributes, dict) else None
    return enclose_tilted(box, parse_number(str(degrees), f"{path}, rotation")) if degrees else box
