"""Settling from images' headers how a whole dataset's boxes lie on its pixels, or refusing it."""

from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

from ovd_manifests.errors import UserError
from ovd_manifests.images import Header, ImageError, read_header
from ovd_manifests.records import Box, ImageRecord
from ovd_manifests.store import Store
from ovd_pipeline.datasets.framing import (
    Exif,
    Framing,
    Size,
    declared_size,
    drawn_orientation,
    exif_evidence,
    fit,
    oriented_size,
    other_declared_size,
    rule_out,
    same_shape,
)
from ovd_pipeline.datasets.geometry import clip_box
from ovd_pipeline.datasets.image_files import ImageFile
from ovd_pipeline.datasets.spec import Spec

SURVEYED = 1000  # images spread over the dataset
FEW = 0.02  # the share of those that may be odd without saying anything of the dataset
ENOUGH_BOXES = 20  # for their positions to be no coincidence
Images = list[tuple[ImageRecord, ImageFile]]


class Seen(NamedTuple):
    record: ImageRecord
    header: Header


class Resized(NamedTuple):
    record: ImageRecord
    declared: Size
    size: Size

    def __str__(self) -> str:
        sizes = "{}x{}, but is {}x{}".format(*self.declared, *self.size)
        return f"{self.record.file_name} is declared as {sizes}"


class Survey(NamedTuple):
    framing: Framing = Framing()
    corrects_many: bool = False  # over a few images are scaled, or turned against their own evidence


def looks_turned(record: ImageRecord) -> bool:
    """Whether its boxes fit only with the declared sides swapped."""
    size = declared_size(record)
    return size is not None and not fit(record.objects, size) and fit(record.objects, size[::-1])


def survey(spec: Spec, sample: Images, suspects: Images, applies_exif: bool) -> Survey:
    """`suspects` are those that look turned. `applies_exif` says that the dataset's tool is known to."""
    if spec.has_fractions:  # which suit any size, and whose tools all apply EXIF
        _require_boxes_inside(
            spec, [(each, item.bbox, (1, 1)) for each, _ in sample for item in each.objects]
        )
        return Survey()
    seen = _read_headers(spec, sample)
    usual: Exif = "auto"
    if spec.exif == "auto":
        usual = _usual_exif(spec, seen + _read_headers(spec, suspects), len(seen), applies_exif)
    resized = []
    as_declared = []
    turned = 0
    for record, header in seen:
        orientation = drawn_orientation(header, record, spec.exif, usual)
        turned += orientation != drawn_orientation(header, record, spec.exif)
        size = oriented_size(header, orientation)
        if declared := other_declared_size(header, record, size):
            resized.append(Resized(record, declared, size))
        else:
            as_declared += [(record, item.bbox, size) for item in record.objects]
    has_wrong_sizes = spec.sizes == "ignore"
    if spec.sizes == "auto":
        has_wrong_sizes = _are_sizes_wrong(spec, resized, len(seen))
    _require_boxes_inside(spec, as_declared)
    scaled = 0 if has_wrong_sizes else len(resized)
    return Survey(Framing(usual, has_wrong_sizes), turned + scaled > FEW * len(seen))


def _read_headers(spec: Spec, images: Images) -> list[Seen]:
    folders = [Store(folder) for folder in spec.images]

    def look(image: tuple[ImageRecord, ImageFile]) -> Seen | None:
        record, file = image
        try:
            with folders[file.folder].open(file.name) as opened:
                return Seen(record, read_header(opened))
        except ImageError:  # it is skipped and counted when it is loaded
            return None

    with ThreadPoolExecutor(1 if all(folder.is_local for folder in folders) else 16) as pool:
        return [each for each in pool.map(look, images) if each]


def _usual_exif(spec: Spec, seen: list[Seen], surveyed: int, applies_exif: bool) -> Exif:
    evidence = [
        (each.record, exif_evidence(each.header, each.record))
        for each in seen
        if each.header.orientation != 1
    ]
    # A declared size is a vote too, until the tool is known to declare one frame and draw in the other.
    trusts_sizes = not applies_exif and not any(
        own.is_firm and looks_turned(record) for record, own in evidence
    )
    votes = {own.exif: record.file_name for record, own in evidence if own.is_firm or trusts_sizes}
    votes.pop("auto", None)
    if applies_exif:
        votes.setdefault("apply", "its tool")
    if len(votes) < 2:
        return next(iter(votes), "auto")
    if (doubtful := sum(not own.is_firm for _, own in evidence)) > FEW * surveyed:
        raise UserError(
            f"{spec.annotations} is of two minds about EXIF orientation: {votes['apply']} says that boxes "
            f"were drawn on turned photographs, and {votes['ignore']} that they were not, which leaves "
            f"{doubtful:,} in doubt. Choose with --set exif=apply, exif=ignore or exif=declared, which "
            "follows each image's declared size, and look at the pictures from `ovd-pipeline inspect`."
        )
    return "auto"


def _are_sizes_wrong(spec: Spec, resized: list[Resized], surveyed: int) -> bool:
    """Or else the images were resized after labelling, which is believed if they kept their shape."""
    if len(resized) <= FEW * surveyed:
        return False
    drawn_on_file = [each for each in resized if rule_out(each.record.objects, each.declared, each.size)]
    drawn_as_declared = [each for each in resized if rule_out(each.record.objects, each.size, each.declared)]
    if drawn_on_file and not drawn_as_declared:
        return True
    reshaped = [each for each in resized if not same_shape(each.declared, each.size)]
    shrunk = [each for each in resized if each.size[0] < 0.75 * each.declared[0]]
    has_small_boxes = sum(len(each.record.objects) for each in shrunk) >= ENOUGH_BOXES and all(
        fit(each.record.objects, each.size) for each in shrunk
    )
    if len(reshaped) > FEW * surveyed or drawn_on_file or has_small_boxes:
        raise UserError(
            f"{spec.annotations}: {len(resized):,} of {surveyed:,} images looked at have another size than "
            f"is declared, and it is unclear which the boxes were drawn at. {(reshaped or resized)[0]}.\n"
            "If the images were stretched after labelling, add --set sizes=scale. If the boxes are in the "
            "files' own pixels, add --set sizes=ignore. Cropped or padded images need their originals."
        )
    return False


def _require_boxes_inside(spec: Spec, boxes: list[tuple[ImageRecord, Box, Size]]) -> None:
    def is_astray(box: Box, size: Size) -> bool:
        _, _, width, height = clip_box(box, *size)
        return max(width, 0) * max(height, 0) < 0.75 * box[2] * box[3]

    astray = [(record, box, size) for record, box, size in boxes if is_astray(box, size)]
    if spec.sizes != "ignore" and len(astray) >= 5 and 3 * len(astray) > len(boxes):
        record, box, size = astray[0]
        raise UserError(
            f"{spec.annotations}: {len(astray):,} of {len(boxes):,} boxes looked at lie largely outside "
            f"their images, such as {[round(side, 3) for side in box]} in {record.file_name}, against "
            f"{size[0]}x{size[1]}.\nThe images may have been resized, or the numbers may be in another "
            "order. If they are right, add --set sizes=ignore."
        )
