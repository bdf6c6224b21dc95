"""Which of a model's detections are reported: those that pass their threshold, and one label an object."""

from collections import defaultdict
from collections.abc import Sequence
from itertools import product
from typing import NamedTuple

import numpy as np

from ovd_corpus.names import name_key
from ovd_trainer.calibration import Calibration
from ovd_trainer.inference.finding import Found
from ovd_trainer.inference.overlaps import iou, survivors
from ovd_trainer.models.base import DetectionModel

LEAST_SIDE = 0.01  # pixels, to which boxes are rounded


class Rule(NamedTuple):
    classes: list[str | None]  # for each query, the trained class that it names
    thresholds: np.ndarray  # for each query
    membership: np.ndarray  # bool [queries, groups]: the queries of one group exclude each other
    sharing: np.ndarray  # pairs of queries that may share a box all the same, as first x queries + second
    overlap: float
    one_label: bool | None = None  # as for `Detector.search`

    def apply(self, found: Found) -> Found:
        # A box can only lose to a better one, so those below every threshold need not be compared.
        found = self.without_rivals(found.take(found.scores >= self.thresholds.min()))
        return found.take(found.scores >= self.thresholds[found.queries])

    def without_rivals(self, found: Found) -> Found:
        """Nor the boxes that lie wholly outside the picture, which clipping has left with no area."""
        found = found.take(found.boxes[:, 2:].min(axis=1) >= LEAST_SIDE)
        if not self.membership.any():
            return found
        same_object = iou(found.boxes, found.boxes) > self.overlap
        return found.take(survivors(same_object & self.rivals(found.queries)))

    def rivals(self, queries: np.ndarray) -> np.ndarray:
        """bool [queries, queries]: whether one object cannot be both, or the same trained class twice."""
        members = self.membership[queries]
        pairs = queries[:, None] * len(self.thresholds) + queries
        return (members[:, None] & members).any(axis=-1) & ~np.isin(pairs, self.sharing)


def build_rule(
    model: DetectionModel,
    queries: Sequence[str],
    calibration: Calibration,
    threshold: float | None = None,
    one_label: bool | None = None,
) -> Rule:
    """The options are those of `Detector.search`.

    A query that describes a trained class, as "red bus" does, has that class's threshold and no rivals.
    """
    trained = calibration.labels()
    by_key = {name_key(name): name for name in trained}
    classes: list[str | None] = []
    thresholds = []
    for query in queries:
        name, is_described = model.text.meaning(query)
        meant = name if name in trained else by_key.get(name_key(name))
        classes.append(None if is_described else meant)
        if threshold is not None:
            thresholds.append(threshold)
        elif meant is None:
            thresholds.append(calibration.free_text_threshold or model.free_text_threshold)
        else:
            thresholds.append(calibration.thresholds.get(meant, model.trained_threshold))
    membership, sharing = rival_groups(classes, calibration, one_label)
    return Rule(
        classes, np.array(thresholds, np.float32), membership, sharing, calibration.overlap, one_label
    )


def rival_groups(
    classes: Sequence[str | None], calibration: Calibration, one_label: bool | None
) -> tuple[np.ndarray, np.ndarray]:
    """A rule's `membership` and `sharing`, with a group for the classes of each training run."""
    if one_label is not None:
        return np.full((len(classes), 1), one_label), np.zeros(0, np.int64)
    rows = defaultdict(list)
    for row, name in enumerate(classes):
        rows[name].append(row)
    membership = np.zeros((len(classes), len(calibration.class_sets)), bool)
    sharing = []
    for column, class_set in enumerate(calibration.class_sets):
        asked = [rows[name] for name in class_set.names]
        membership[[row for each in asked for row in each], column] = True
        for first, second in class_set.sharing:
            for one, other in product(asked[first], asked[second]):
                sharing += [one * len(classes) + other, other * len(classes) + one]
    return membership, np.array(sharing, np.int64)
