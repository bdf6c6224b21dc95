"""The lines of YOLO's label files. What the numbers mean is decided once, from all of a split's lines."""

import math
from collections.abc import Callable, Iterator
from typing import NamedTuple

from ovd_manifests.errors import UserError
from ovd_manifests.records import Box
from ovd_pipeline.datasets.geometry import enclose_points
from ovd_pipeline.datasets.source import parse_number, read_text

FARTHEST = 2  # as a fraction of the image: tools let shapes leave it, but pixels are larger numbers


class Line(NamedTuple):
    path: str
    number: int
    key: str  # the class's
    values: tuple[float, ...]
    ends_in_integer: bool  # `1` or `2.0`, but not `1.0`, which may be an image's edge

    @property
    def place(self) -> str:
        return f"{self.path}, line {self.number}"


def read_label_lines(path: str) -> Iterator[Line]:
    for number, text in enumerate(read_text(path).splitlines(), 1):
        if words := text.split():
            where = f"{path}, line {number}"
            if (len(words) == 1 and "," in text) or words[0].endswith(","):
                raise UserError(f"{where} has commas between its numbers; YOLO has spaces")
            key, *values = (parse_number(word, where) for word in words)
            is_integer = words[-1].isdigit() or bool(values and values[-1] > 1 and values[-1].is_integer())
            yield Line(path, number, f"{key:g}", tuple(values), is_integer)


def box_reader(lines: list[Line], keypoint_numbers: int | None) -> Callable[[Line], Box]:
    """How to get each line's box: after its class, a line has a shape, and then perhaps other numbers.

    The shape is a centre and size, or the corners of a polygon; files may mix those. The other numbers are
    keypoints, or a score and a track's id, and every line has the same.
    """
    if keypoint_numbers or (keypoint_numbers is None and _are_poses(lines)):
        return lambda line: _pose_box(line, keypoint_numbers)
    is_tracked = _are_tracked(lines)
    # A polygon with one number too few or too many would pass for one with a score.
    scored = [len(line.values) % 2 == 1 for line in lines if len(line.values) > 5]
    if not is_tracked and any(scored) and not all(scored):
        odd = next(line for line in lines if len(line.values) > 5 and len(line.values) % 2)
        raise UserError(f"{odd.place}: the polygon has an odd count of numbers, unlike the others")
    return lambda line: _plain_box(line, is_tracked)


def _are_tracked(lines: list[Line]) -> bool:
    """Ultralytics appends the score and then the id, which it leaves out for an object with no track."""
    even = [line for line in lines if len(line.values) % 2 == 0]
    return (
        bool(even)
        and all(
            len(line.values) > 4
            and line.ends_in_integer
            and line.values[-1] >= 1
            and 0 <= line.values[-2] <= 1
            for line in even
        )
        and (all(len(line.values) == 6 for line in even) or any(line.values[-1] > 1 for line in even))
    )


def _are_poses(lines: list[Line]) -> bool:
    """Without a `kpt_shape`, poses show by their visibility flags, or else by lying in their boxes."""
    counts = {len(line.values) for line in lines}
    if len(counts) != 1 or (extra := counts.pop() - 4) < 2:
        return False
    if extra % 3 == 0 and all(
        set(line.values[6::3]) <= {0, 1, 2} and _holds_points(line, step=3, slack=0.1) for line in lines
    ):
        return True
    is_enough = len({line.values for line in lines}) > 1 and not _are_tracked(lines)
    if is_enough and extra % 2 == 0 and all(_holds_points(line, step=2, slack=0.01) for line in lines):
        raise UserError(
            f"{lines[0].place} and all the others could be polygons, or boxes with keypoints: add "
            f"`kpt_shape: [{extra // 2}, 2]` for keypoints, or `kpt_shape: []` for polygons, to the data.yaml"
        )
    return False


def _holds_points(line: Line, step: int, slack: float) -> bool:
    """Whether the first four numbers are a box inside the image, around the points that follow."""
    x, y, width, height = line.values[:4]
    points = zip(line.values[4::step], line.values[5::step], strict=True)
    is_inside = abs(x - 0.5) + width / 2 <= 0.5 + slack and abs(y - 0.5) + height / 2 <= 0.5 + slack
    return is_inside and all(
        (a, b) == (0, 0) or (abs(a - x) <= width / 2 + slack and abs(b - y) <= height / 2 + slack)
        for a, b in points
    )


def _pose_box(line: Line, keypoint_numbers: int | None) -> Box:
    extra = len(line.values) - 4
    if keypoint_numbers is not None and extra and extra - keypoint_numbers not in (0, 1, 2):
        raise UserError(f"{line.place} has {extra} numbers after its box; kpt_shape gives {keypoint_numbers}")
    return _shape_box(line, line.values[:4])


def _plain_box(line: Line, is_tracked: bool) -> Box:
    values = line.values
    if len(values) > 4 and len(values) % 2:
        if not 0 <= values[-1] <= 1 and max(values[:-1]) <= FARTHEST:
            raise UserError(
                f"{line.place} ends in {values[-1]:g}, which is no score: if it is an angle, export the "
                "corners instead (YOLO OBB), and if it is a track's id, remove it"
            )
        return _shape_box(line, values[:-1])
    return _shape_box(line, values[:-2] if is_tracked else values)


def _shape_box(line: Line, values: tuple[float, ...]) -> Box:
    if len(values) < 4 or not all(math.isnan(value) or abs(value) <= FARTHEST for value in values):
        raise UserError(f"{line.place}: expected a box or polygon in fractions of the image's size")
    if len(values) == 4:
        x, y, width, height = values
        return x - width / 2, y - height / 2, width, height
    return enclose_points(list(zip(values[::2], values[1::2], strict=True)))
