"""report.html: curves, a confusion matrix and pictures of the worst mistakes, in one file."""

import base64
from collections import Counter, defaultdict
from typing import Any, NamedTuple

import numpy as np
from PIL import Image, ImageDraw

from ovd_manifests.drawing import PALETTE
from ovd_manifests.pages import render_page
from ovd_trainer.data.shard_set import ShardSet
from ovd_trainer.data.views import decode
from ovd_trainer.evaluation.review import NOTHING, Mistake
from ovd_trainer.evaluation.scores import Scores
from ovd_trainer.evaluation.tally import THRESHOLDS, Tally
from ovd_trainer.inference.overlaps import corners
from ovd_trainer.inference.pictures import jpeg_bytes

CURVES = 8  # classes in the large chart
MOST_ROWS = 2000  # of the table of classes
MATRIX_CLASSES = 25
CONFUSIONS_LISTED = 10
CROP_SIDE = 256
CONTEXT = 1.8  # a crop's side, as a multiple of its boxes'
LEAST_CROP = 0.2  # of the image's longer side
TRUE_COLOUR = "#00e046"
FOUND_COLOUR = "#ff2e2e"
_OTHERS = -2


class Curve(NamedTuple):
    name: str
    colour: str
    points: str  # for an SVG polyline in a square of 100
    mark: tuple[float, float] | None = None  # where `detect` works


class Card(NamedTuple):
    picture: str  # a JPEG in base 64
    image: str
    true_name: str | None
    found_name: str | None
    score: float
    reason: str


def report_page(scores: Scores, shards: ShardSet, origin: dict[str, str]) -> str:
    """`origin` has at least `model` and `shards`, as a shared file may name them."""
    metrics, review, notes = scores
    names = [each.name for each in shards.classes]
    figures = review.class_figures()
    precisions = {each["id"]: each for each in metrics["per_class"]}
    rows = [row for row, each in enumerate(figures) if each["objects"] or each["reported"]]
    rows.sort(key=lambda row: (-figures[row]["objects"], -figures[row]["reported"]))
    curves = [
        _curve(names[row], PALETTE[place % len(PALETTE)], review.tally.of(np.array([row])), figures[row])
        for place, row in enumerate(rows[:MOST_ROWS])
    ]
    unscored = {"AP": None, "AP50": None}
    classes = [
        precisions.get(shards.classes[row].id, unscored) | figures[row] | {"name": names[row], "curve": curve}
        for row, curve in zip(rows, curves, strict=False)
    ]
    cards = _cards([*review.false, *review.missed], shards, names)
    return render_page(
        "ovd_trainer.evaluation",
        "report.html",
        title=f"{origin['model']} on {origin['shards']}",
        metrics=metrics,
        objects=int(review.tally.objects.sum()),
        notes=notes,
        origin=origin,
        classes=classes,
        classes_left_out=len(rows) - len(classes),
        curves=[*curves[:CURVES], _curve("all classes", "currentColor", review.tally, metrics["detect"])],
        by_threshold=_by_threshold(review.tally),
        matrix=_matrix(review.confusions, rows[:MATRIX_CLASSES], names),
        confusions=_commonest_confusions(review.confusions, names),
        false_boxes=cards[: len(review.false)],
        missed=cards[len(review.false) :],
        true_colour=TRUE_COLOUR,
        found_colour=FOUND_COLOUR,
    )


def _rates(tally: Tally) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The thresholds at which anything is reported, with the precision and recall at each."""
    right = tally.right.sum(axis=0)
    reported = tally.reported.sum(axis=0)
    some = reported > 0
    return THRESHOLDS[some], right[some] / reported[some], right[some] / max(1, tally.objects.sum())


def _points(across: np.ndarray, up: np.ndarray) -> str:
    pairs = (f"{100 * x:.1f},{100 - 100 * y:.1f}" for x, y in zip(across, up, strict=True))
    return " ".join(dict.fromkeys(pairs))


def _curve(name: str, colour: str, tally: Tally, figures: dict[str, Any]) -> Curve:
    _, precision, recall = _rates(tally)
    points = _points(np.append(recall, recall[-1:] * 0), np.append(precision, precision[-1:]))
    if figures["precision"] is None or figures["recall"] is None:
        return Curve(name, colour, points)
    return Curve(
        name, colour, points, (round(100 * figures["recall"], 1), round(100 - 100 * figures["precision"], 1))
    )


def _by_threshold(tally: Tally) -> list[Curve]:
    thresholds, precision, recall = _rates(tally)
    return [
        Curve("precision", "#008bd1", _points(thresholds, precision)),
        Curve("recall", "#ff8c00", _points(thresholds, recall)),
        Curve("F1", "currentColor", _points(THRESHOLDS, tally.f1())),
    ]


def _matrix(confusions: Counter[tuple[int, int]], shown: list[int], names: list[str]) -> dict[str, Any]:
    """Rows are true classes and columns reported ones. The last of each is for no object and no box."""
    cells: Counter[tuple[int, ...]] = Counter()
    for pair, times in confusions.items():
        cells[tuple(each if each in shown or each == NOTHING else _OTHERS for each in pair)] += times
    has_others = any(_OTHERS in pair for pair in cells)
    order = [*shown, *[_OTHERS] * has_others, NOTHING]
    return {
        "names": [names[row] for row in shown] + ["other classes"] * has_others,
        "classes": len(shown),
        "rows": [[cells[true, found] for found in order] for true in order],
    }


def _commonest_confusions(
    confusions: Counter[tuple[int, int]], names: list[str]
) -> list[tuple[str, str, int]]:
    wrong = (
        (pair, times)
        for pair, times in confusions.most_common()
        if NOTHING not in pair and pair[0] != pair[1]
    )
    return [(names[true], names[found], times) for (true, found), times in wrong][:CONFUSIONS_LISTED]


def _cards(mistakes: list[Mistake], shards: ShardSet, names: list[str]) -> list[Card]:
    """The shards are read again for their pictures, as far as the last one that is needed."""
    waiting = defaultdict(list)
    for number, mistake in enumerate(mistakes):
        waiting[mistake.record.id].append(number)
    crops = {}
    for sample in shards.read(0, shards.images if waiting else 0):
        for number in waiting.pop(sample.record.id, ()):
            crops[number] = _crop(decode(sample.image, sample.record), mistakes[number])
        if not waiting:
            break
    return [
        Card(
            picture=base64.b64encode(crops[number]).decode(),
            image=each.record.file_name.replace("\\", "/").rpartition("/")[2].partition("?")[0],
            true_name=None if each.true_class == NOTHING else names[each.true_class],
            found_name=None if each.found_class == NOTHING else names[each.found_class],
            score=each.score,
            reason=each.reason,
        )
        for number, each in enumerate(mistakes)
    ]


def _crop(picture: Image.Image, mistake: Mistake) -> bytes:
    drawn = {TRUE_COLOUR: mistake.true_box, FOUND_COLOUR: mistake.found_box}
    boxes = {colour: corners(box[None]).reshape(2, 2) for colour, box in drawn.items() if box is not None}
    points = np.concatenate(list(boxes.values()))
    side = max(CONTEXT * np.ptp(points, axis=0).max(), LEAST_CROP * max(picture.size))
    sides = np.minimum(side, picture.size)
    start = ((points.min(axis=0) + points.max(axis=0) - sides) / 2).clip(0, picture.size - sides)
    scale = CROP_SIDE / sides.max()
    width, height = (sides * scale).round().clip(min=1).astype(int).tolist()
    left, top = start.tolist()
    right, bottom = np.minimum(start + sides, picture.size).tolist()
    crop = picture.resize((width, height), box=(left, top, right, bottom))
    # The true box is the thicker, so that it shows where the two coincide.
    for colour, box in boxes.items():
        line = 4 if colour == TRUE_COLOUR and len(boxes) > 1 else 2
        ImageDraw.Draw(crop).rectangle(((box - start) * scale).ravel().tolist(), outline=colour, width=line)
    return jpeg_bytes(crop, 82)
