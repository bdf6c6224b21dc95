"""Choosing the thresholds, and the overlap for one label an object, that give the best F1 on validation."""

from collections.abc import Sequence

import numpy as np
from msgspec.structs import replace
from scipy.ndimage import gaussian_filter1d

from ovd_trainer.calibration import DEFAULT_OVERLAP, Calibration
from ovd_trainer.evaluation.matching import truth_of
from ovd_trainer.evaluation.metrics import Outcome
from ovd_trainer.evaluation.tally import STEP, THRESHOLDS, Tally, count
from ovd_trainer.inference.rule import Rule

OVERLAPS = (DEFAULT_OVERLAP, 0.6, 0.5, 0.4, 0.8)  # the first wins a tie
MOST_IMAGES = 2000
SMOOTHING = 0.15  # in logits: a threshold should not sit in a chance gap between two scores
POOLED_OBJECTS = 50  # each class is judged as if it also had this many objects of the average class
# A threshold for free text is chosen only from at least this many untrained classes, and objects of them.
LEAST_FREE_TEXT_CLASSES = 10
LEAST_FREE_TEXT_OBJECTS = 100


def calibrate(
    calibration: Calibration, rule: Rule, outcomes: Sequence[Outcome], benchmark: str | None
) -> Calibration:
    """With new thresholds, unless nothing was found. The rule is for the outcomes' queries."""
    outcomes = outcomes[:: 1 + (len(outcomes) - 1) // MOST_IMAGES]
    truths = [truth_of(outcome.record, benchmark) for outcome in outcomes]
    is_trained = np.array([name is not None for name in rule.classes])

    def tally_at(overlap: float) -> Tally:
        kept = [rule._replace(overlap=overlap).without_rivals(outcome.found) for outcome in outcomes]
        return count(kept, truths, len(rule.classes))

    tallies = ((overlap, tally_at(overlap)) for overlap in OVERLAPS)
    overlap, tally = max(tallies, key=lambda pair: _smooth(pair[1].of(is_trained).f1()).max())
    trained = tally.of(is_trained)
    untrained = tally.of(~is_trained)
    is_varied = np.count_nonzero(untrained.right.any(axis=1)) >= LEAST_FREE_TEXT_CLASSES
    if is_varied and untrained.objects.sum() >= LEAST_FREE_TEXT_OBJECTS:
        calibration = replace(calibration, free_text_threshold=best_threshold(untrained))
    if not trained.right.any():
        return calibration

    # Of the classes that the validation shards lack, this run's get the common threshold.
    common = dict.fromkeys(calibration.class_sets[-1].names, best_threshold(trained))
    names = [name for name in rule.classes if name is not None]
    thresholds = calibration.thresholds | common | dict(zip(names, class_thresholds(trained), strict=True))
    return replace(calibration, thresholds=thresholds, overlap=overlap)


def best_threshold(tally: Tally) -> float:
    """The best single one for all the classes."""
    return _peak(_smooth(tally.f1()))


def class_thresholds(tally: Tally) -> list[float]:
    """One for each class, for the best F1 over all of them.

    F1 is highest when each class reports detections for as long as their chance of being right exceeds half
    of that F1. So a right detection gains 1, and each reported one costs that half.
    """
    gains = _smooth(tally.right - tally.f1().max() / 2 * tally.reported)
    pooled = gains.sum(axis=0) * POOLED_OBJECTS / max(tally.objects.sum(), POOLED_OBJECTS)
    return [_peak(own + pooled) for own in gains]


def _smooth(curves: np.ndarray) -> np.ndarray:
    return gaussian_filter1d(curves.astype(float), SMOOTHING / STEP, mode="nearest")


def _peak(curve: np.ndarray) -> float:
    """Where many thresholds do equally well, the middle one leaves most room on both sides."""
    best = np.flatnonzero(curve >= curve.max() - 1e-9)
    return float(THRESHOLDS[best[len(best) // 2]])
