"""The picture that boxes were drawn on, against the pixels in the file: turned by EXIF, or resized since."""

from collections.abc import Sequence
from typing import Literal, NamedTuple

from ovd_manifests.images import QUARTER_TURNS, Header
from ovd_manifests.records import ImageRecord, ObjectRecord

Size = tuple[int, int]
Exif = Literal["auto", "apply", "ignore", "declared"]
Sizes = Literal["auto", "scale", "ignore"]
SLACK = 2  # pixels by which tools' rounding may miss


class Framing(NamedTuple):
    """What a dataset as a whole shows of its labelling, for the images that do not show it themselves."""

    exif: Exif = "auto"  # "auto": nothing
    has_wrong_sizes: bool = False  # its declared sizes are not those that the boxes were drawn at


class Evidence(NamedTuple):
    """What one photograph tells of how its labelling tool treated EXIF."""

    exif: Exif  # "auto": nothing
    is_firm: bool = False


def exif_evidence(header: Header, record: ImageRecord) -> Evidence:
    """Only a quarter turn leaves any, since it swaps the sides.

    A declared size like the stored one proves little: some tools draw on the turned picture all the same.
    """
    if header.orientation not in QUARTER_TURNS or header.size[0] == header.size[1]:
        return Evidence("auto")
    frame = declared_size(record) or header.size
    fits = fit(record.objects, frame)
    fits_swapped = fit(record.objects, frame[::-1])
    if fits != fits_swapped:
        is_as_stored = _is_wide(frame if fits else frame[::-1]) == _is_wide(header.size)
        return Evidence("ignore" if is_as_stored else "apply", is_firm=True)
    if declared_size(record) is None:
        return Evidence("auto")
    return Evidence("ignore") if _is_wide(frame) == _is_wide(header.size) else Evidence("apply", is_firm=True)


def drawn_orientation(header: Header, record: ImageRecord, exif: Exif = "auto", usual: Exif = "auto") -> int:
    """The orientation to apply, given the setting and what is usual in the dataset."""
    if exif in ("auto", "declared"):
        own = exif_evidence(header, record)
        exif = own.exif if own.is_firm or usual == "auto" else usual
    return 1 if exif == "ignore" else header.orientation


def oriented_size(header: Header, orientation: int) -> Size:
    return header.size[::-1] if orientation in QUARTER_TURNS else header.size


def other_declared_size(header: Header, record: ImageRecord, size: Size) -> Size | None:
    """The declared size, if it is not the picture's. A photograph's may be either way round."""
    declared = declared_size(record)
    if declared is None:
        return None
    if header.orientation in QUARTER_TURNS and _is_wide(declared) != _is_wide(size):
        declared = declared[::-1]
    return declared if max(abs(declared[0] - size[0]), abs(declared[1] - size[1])) > SLACK else None


def declared_size(record: ImageRecord) -> Size | None:
    return (record.width, record.height) if record.width > 0 and record.height > 0 else None


def fit(objects: Sequence[ObjectRecord], size: Size) -> bool:
    right, bottom = (side + max(SLACK, side / 50) for side in size)  # people overshoot an edge a little
    return all(
        x + width <= right and y + height <= bottom for x, y, width, height in (o.bbox for o in objects)
    )


def rule_out(objects: Sequence[ObjectRecord], size: Size, other: Size) -> bool:
    """Whether the boxes cannot have been drawn at `size`, but could at the other."""
    centres = ((x + width / 2, y + height / 2) for x, y, width, height in (item.bbox for item in objects))
    return any(x > size[0] or y > size[1] for x, y in centres) and fit(objects, other)


def same_shape(one: Size, other: Size) -> bool:
    """Whether the smaller is the larger scaled down, to within the rounding of its sides."""
    (small_width, small_height), (width, height) = sorted([one, other])
    return abs(small_width * height - small_height * width) <= width + height


def _is_wide(size: Size) -> bool:
    return size[0] > size[1]
