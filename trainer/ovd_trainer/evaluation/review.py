"""What `detect` would report on the evaluated images: precision, recall, confusions and worst mistakes."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from ovd_manifests.records import ImageRecord
from ovd_trainer.evaluation.matching import FALSE, MATCH_IOU, Truth, match, truth_of
from ovd_trainer.evaluation.metrics import Outcome
from ovd_trainer.evaluation.tally import THRESHOLDS, Tally, count
from ovd_trainer.inference.finding import Found
from ovd_trainer.inference.overlaps import iou
from ovd_trainer.inference.rule import Rule

NOTHING = -1  # the true class of a box on no object, and the reported class of an object with no box
WORST = 24  # mistakes of each kind
LOOSE_IOU = 0.1


class Mistake(NamedTuple):
    badness: float
    record: ImageRecord
    query: int
    true_box: np.ndarray | None
    true_class: int
    found_box: np.ndarray | None
    found_class: int
    score: float
    reason: str


@dataclass
class Review:
    tally: Tally
    thresholds: np.ndarray  # for each class
    confusions: Counter[tuple[int, int]] = field(default_factory=Counter)  # by true and reported class
    false: list[Mistake] = field(default_factory=list)
    missed: list[Mistake] = field(default_factory=list)

    def figures(self) -> dict[str, float | None]:
        """Over all classes. The best single threshold is chosen with hindsight, on these very images."""
        right, reported = self._counts()
        best = self.tally.f1().argmax()
        hindsight = {"best_F1": float(self.tally.f1()[best]), "best_threshold": float(THRESHOLDS[best])}
        return _rates(right.sum(), reported.sum(), self.tally.objects.sum()) | hindsight

    def class_figures(self) -> list[dict[str, Any]]:
        right, reported = self._counts()
        columns = zip(
            self.tally.objects.tolist(), reported.tolist(), right, self.thresholds.tolist(), strict=True
        )
        return [
            {"objects": objects, "reported": found, "threshold": round(threshold, 4)}
            | _rates(hits, found, objects)
            for objects, found, hits, threshold in columns
        ]

    def _counts(self) -> tuple[np.ndarray, np.ndarray]:
        right = np.zeros(len(self.thresholds), np.int64)
        reported = np.zeros_like(right)
        for (true, found), times in self.confusions.items():
            if found != NOTHING:
                reported[found] += times
                right[found] += times * (true == found)
        return right, reported


def review(outcomes: Sequence[Outcome], rule: Rule, benchmark: str | None) -> Review:
    truths = [truth_of(outcome.record, benchmark) for outcome in outcomes]
    candidates = [rule.without_rivals(outcome.found) for outcome in outcomes]
    result = Review(count(candidates, truths, len(rule.thresholds)), rule.thresholds)
    for outcome, found, truth in zip(outcomes, candidates, truths, strict=True):
        reported = found.take(found.scores >= rule.thresholds[found.queries])
        matches = match(reported, truth)
        missed = np.setdiff1d(np.flatnonzero(truth.counted), matches)
        result.confusions.update(_confusions(reported, matches, truth, missed))
        # One mistake of each kind from an image, so that a single bad one does not fill the page.
        if (matches == FALSE).any():
            result.false.append(_false(outcome.record, reported, np.flatnonzero(matches == FALSE)[0], truth))
        if len(missed):
            misses = (_miss(outcome.record, found, rule, truth, row) for row in missed)
            result.missed.append(max(misses, key=lambda each: each.badness))
    result.false = _worst(result.false)
    result.missed = _worst(result.missed)
    return result


def _rates(right: int, reported: int, objects: int) -> dict[str, float | None]:
    return {
        "precision": float(right / reported) if reported else None,
        "recall": float(right / objects) if objects else None,
        "F1": float(2 * right / (reported + objects)) if reported + objects else None,
    }


def _confusions(found: Found, matches: np.ndarray, truth: Truth, missed: np.ndarray) -> list[tuple[int, int]]:
    """A false box on a missed object counts once, as a confusion of their two classes."""
    pairs = [(query, query) for query in found.queries[matches >= 0].tolist()]
    false = found.take(matches == FALSE)
    unexplained = np.ones(len(missed), bool)
    for query, overlaps in zip(false.queries.tolist(), iou(false.boxes, truth.boxes[missed]), strict=True):
        overlaps = overlaps * unexplained
        if overlaps.max(initial=0) >= MATCH_IOU:
            unexplained[overlaps.argmax()] = False
            pairs.append((int(truth.classes[missed[overlaps.argmax()]]), query))
        else:
            pairs.append((NOTHING, query))
    return pairs + [(row, NOTHING) for row in truth.classes[missed[unexplained]].tolist()]


def _false(record: ImageRecord, found: Found, row: int, truth: Truth) -> Mistake:
    query = int(found.queries[row])
    score = float(found.scores[row])
    overlaps = iou(found.boxes[row, None], truth.boxes)[0]
    own = overlaps * (truth.classes == query)
    if own.max(initial=0) >= MATCH_IOU:
        nearest = own.argmax()
        reason = "a second box on one object"
    elif overlaps.max(initial=0) >= MATCH_IOU:
        nearest = overlaps.argmax()
        reason = "the wrong class"
    elif own.max(initial=0) >= LOOSE_IOU:
        nearest = own.argmax()
        reason = f"a loose box, with IoU {own.max():.2f}"
    else:
        return Mistake(
            score, record, query, None, NOTHING, found.boxes[row], query, score, "no such label here"
        )
    true = (truth.boxes[nearest], int(truth.classes[nearest]))
    return Mistake(score, record, query, *true, found.boxes[row], query, score, reason)


def _miss(record: ImageRecord, found: Found, rule: Rule, truth: Truth, row: int) -> Mistake:
    """Worse for a larger object, and the further that the model was from reporting it."""
    box = truth.boxes[row]
    query = int(truth.classes[row])
    size = float(np.sqrt(box[2] * box[3] / (record.width * record.height)))
    overlaps = iou(found.boxes, box[None])[:, 0]
    is_own = found.queries == query
    passes = found.scores >= rule.thresholds[found.queries]
    explanations = (
        (~is_own & passes & (overlaps >= MATCH_IOU), 1.0, "taken for another class"),
        (is_own & passes & (overlaps >= MATCH_IOU), 0.5, "shares one box with its neighbour"),
        (is_own & passes & (overlaps >= LOOSE_IOU), 0.5, "only a loose box"),
        (is_own & (overlaps >= MATCH_IOU), 0.5, f"below the threshold of {rule.thresholds[query]:.2f}"),
    )
    for rows, weight, reason in explanations:
        if rows.any():
            best = rows.argmax()
            nearest = (found.boxes[best], int(found.queries[best]), float(found.scores[best]))
            return Mistake(weight * size, record, query, box, query, *nearest, reason)
    return Mistake(size, record, query, box, query, None, NOTHING, 0.0, "no box at all")


def _worst(mistakes: list[Mistake]) -> list[Mistake]:
    """Each class's worst is taken before any class's second, so that one class does not hide the others."""
    mistakes = sorted(mistakes, key=lambda each: -each.badness)
    seen: Counter[int] = Counter()
    turns = []
    for mistake in mistakes:
        turns.append(seen[mistake.query])
        seen[mistake.query] += 1
    return [mistakes[row] for row in sorted(np.argsort(turns, kind="stable")[:WORST])]
