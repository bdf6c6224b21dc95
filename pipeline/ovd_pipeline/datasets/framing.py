"""The picture that boxes were drawn on, against the pixels in the file: turned by EXIF, or resized since."""

from collections.abc import Sequence
from typing import Literal, NamedTuple

from ovd_manifests.images import QUARTER_TURNS, Header
from ovd_manifests.records import Box, ImageRecord

Size = tuple[int, int]
Exif = Literal["auto", "apply", "ignore"]
SLACK = 2  # pixels by which tools' rounding lets a box leave its image


class Evidence(NamedTuple):
    """What one photograph tells of how its labelling tool treated EXIF."""

    exif: Exif  # "auto": nothing
    is_proven: bool = False  # by a box, and not only by the declared size


def exif_evidence(header: Header, record: ImageRecord) -> Evidence:
    """Only a quarter turn leaves any, since it swaps the sides."""
    stored, turned = header.size, header.size[::-1]
    declared = record.width, record.height
    if header.orientation not in QUARTER_TURNS or stored == turned or not all(declared):
        return Evidence("auto")
    boxes = [item.bbox for item in record.objects]
    if fit(boxes, declared) != fit(boxes, declared[::-1]):
        frame = declared if fit(boxes, declared) else declared[::-1]
        return Evidence("ignore" if same_shape(frame, stored) else "apply", is_proven=True)
    return Evidence("ignore" if same_shape(declared, stored) else "apply")


def drawn_orientation(header: Header, record: ImageRecord, exif: Exif = "auto") -> int:
    """The orientation to apply. `auto` is left only where the dataset as a whole told nothing."""
    if exif == "auto":
        exif = exif_evidence(header, record).exif
    return 1 if exif == "ignore" else header.orientation


def fit(boxes: Sequence[Box], size: Size) -> bool:
    return all(
        x + width <= size[0] + SLACK and y + height <= size[1] + SLACK for x, y, width, height in boxes
    )


def same_shape(one: Size, other: Size) -> bool:
    """Whether the smaller is the larger scaled down, to within the rounding of its sides."""
    (small_width, small_height), (width, height) = sorted([one, other])
    return abs(small_width * height - small_height * width) <= width + height
