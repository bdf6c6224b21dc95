"""Right and false detections counted at every threshold."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from scipy.special import expit

from ovd_trainer.evaluation.matching import IGNORED, Truth, match
from ovd_trainer.inference.finding import Found

STEP = 0.05  # between thresholds, as logits, which spreads small and large scores alike
THRESHOLDS = expit(np.arange(-140, 141) * STEP).round(4)


class Tally(NamedTuple):
    right: np.ndarray  # [classes, thresholds]
    reported: np.ndarray  # [classes, thresholds]: right or false
    objects: np.ndarray  # [classes]

    def of(self, classes: np.ndarray) -> "Tally":
        return Tally(self.right[classes], self.reported[classes], self.objects[classes])

    def f1(self) -> np.ndarray:
        """Over all the classes together, at each threshold."""
        return 2 * self.right.sum(axis=0) / (self.reported.sum(axis=0) + self.objects.sum()).clip(min=1)


def count(found: Sequence[Found], truths: Sequence[Truth], classes: int) -> Tally:
    right = np.zeros((classes, len(THRESHOLDS)), np.int32)
    reported = np.zeros_like(right)
    objects = np.zeros(classes, np.int64)
    for own, truth in zip(found, truths, strict=True):
        matches = match(own, truth)
        highest_passed = np.searchsorted(THRESHOLDS, own.scores, side="right") - 1
        for table, rows in ((right, matches >= 0), (reported, matches != IGNORED)):
            rows = rows & (highest_passed >= 0)
            np.add.at(table, (own.queries[rows], highest_passed[rows]), 1)
        np.add.at(objects, truth.classes[truth.counted], 1)
    return Tally(_from_the_top(right), _from_the_top(reported), objects)


def _from_the_top(table: np.ndarray) -> np.ndarray:
    return table[:, ::-1].cumsum(axis=1)[:, ::-1]
