"""Which detections are right, by COCO's and LVIS's rules at an overlap of one half."""

from typing import NamedTuple

import numpy as np

from ovd_manifests.records import ImageRecord
from ovd_trainer.inference.finding import Found
from ovd_trainer.inference.overlaps import iou, share_inside

MATCH_IOU = 0.5
FALSE = -1
IGNORED = -2  # on a crowd, or of a class that the image's labels leave open


class Truth(NamedTuple):
    """An image's objects, with a row for each of an object's classes."""

    boxes: np.ndarray
    classes: np.ndarray
    counted: np.ndarray  # neither a crowd nor difficult
    judged: np.ndarray | None  # the only classes whose detections can be false, if labels are incomplete


def truth_of(record: ImageRecord, benchmark: str | None) -> Truth:
    pairs = [(item, row) for item in record.objects for row in dict.fromkeys(item.classes)]
    classes = np.array([row for _, row in pairs], np.int64)
    judged = None
    if benchmark == "lvis":
        judged = np.setdiff1d([*classes, *record.negative_classes], record.not_exhaustive_classes)
    elif benchmark == "fg_ovd":
        judged = np.array([*classes, *(row for item in record.objects for row in item.negative_classes)])
    return Truth(
        np.array([item.bbox for item, _ in pairs], float).reshape(-1, 4),
        classes,
        np.array([not (item.crowd or item.difficult) for item, _ in pairs], bool),
        judged,
    )


def match(found: Found, truth: Truth) -> np.ndarray:
    """For each detection: its object's row, FALSE or IGNORED. Better detections choose first."""
    matches = np.full(len(found.scores), FALSE)
    same_class = found.queries[:, None] == truth.classes
    overlaps = iou(found.boxes, truth.boxes) * (same_class & truth.counted)
    for row in np.flatnonzero((overlaps >= MATCH_IOU).any(axis=1)):
        best = overlaps[row].argmax()
        if overlaps[row, best] >= MATCH_IOU:
            matches[row] = best
            overlaps[:, best] = 0
    on_crowd = (share_inside(found.boxes, truth.boxes) >= MATCH_IOU) & same_class & ~truth.counted
    is_excused = on_crowd.any(axis=1)
    if truth.judged is not None:
        is_excused |= ~np.isin(found.queries, truth.judged)
    matches[(matches == FALSE) & is_excused] = IGNORED
    return matches
