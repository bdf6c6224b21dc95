"""What `Detector` returns."""

from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
from PIL import Image

from ovd_manifests.drawing import draw_boxes
from ovd_manifests.records import Box
from ovd_trainer.inference.finding import Found
from ovd_trainer.inference.overlaps import corners
from ovd_trainer.inference.pictures import jpeg_bytes

if TYPE_CHECKING:
    import supervision

NOTEBOOK_SIDE = 1280  # pixels


class Detection(NamedTuple):
    query: str
    score: float
    bbox: Box  # x, y, width and height, in pixels of the upright image

    @property
    def xyxy(self) -> tuple[float, float, float, float]:
        """Left, top, right and bottom."""
        x, y, width, height = self.bbox
        return x, y, round(x + width, 2), round(y + height, 2)


class Result(list[Detection]):
    """One image's detections, best first. It is a list, and also gives them as arrays and as a picture."""

    def __init__(self, detections: Iterable[Detection], image: Image.Image, queries: Sequence[str]) -> None:
        super().__init__(detections)
        self.image = image  # upright, in RGB
        self.queries = tuple(queries)

    @property
    def xyxy(self) -> np.ndarray:
        """float32 [detections, (left, top, right, bottom)]."""
        return corners(np.array([each.bbox for each in self], np.float32).reshape(-1, 4))

    @property
    def scores(self) -> np.ndarray:
        return np.array([each.score for each in self], np.float32)

    @property
    def class_ids(self) -> np.ndarray:
        """Each detection's place in `queries`."""
        numbers = {query: number for number, query in enumerate(self.queries)}
        return np.array([numbers[each.query] for each in self], np.int64)

    def draw(self) -> Image.Image:
        return draw_detections(self.image, self, self.queries)

    def to_supervision(self) -> "supervision.Detections":
        import supervision

        names = np.array([each.query for each in self], str)
        return supervision.Detections(
            self.xyxy, confidence=self.scores, class_id=self.class_ids, data={"class_name": names}
        )

    def _repr_jpeg_(self) -> bytes:
        """What a notebook shows."""
        picture = self.draw()
        picture.thumbnail((NOTEBOOK_SIDE, NOTEBOOK_SIDE))
        return jpeg_bytes(picture)


def as_detections(found: Found, queries: Sequence[str]) -> list[Detection]:
    rows = zip(found.boxes.tolist(), found.scores.tolist(), found.queries.tolist(), strict=True)
    return [
        Detection(queries[query], round(score, 4), (round(x, 2), round(y, 2), round(w, 2), round(h, 2)))
        for (x, y, w, h), score, query in rows
    ]


def draw_detections(
    picture: Image.Image, detections: Iterable[Detection], queries: Sequence[str] = ()
) -> Image.Image:
    """A copy of the picture with the boxes on it, the best on top."""
    ordered = sorted(detections, key=lambda each: -each.score)
    boxes = [each.bbox for each in ordered]
    names = [each.query for each in ordered]
    return draw_boxes(picture, boxes, names, [each.score for each in ordered], queries)
