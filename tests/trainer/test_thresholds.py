"""Which detections count as right, which classes exclude each other, and the thresholds that are chosen."""

import numpy as np
import pytest
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

from ovd_manifests.records import ImageRecord, ObjectRecord
from ovd_trainer.calibration import Calibration, ClassSet
from ovd_trainer.checkpoint import Checkpoint
from ovd_trainer.data.class_sets import read_class_set
from ovd_trainer.evaluation.matching import IGNORED, match, truth_of
from ovd_trainer.evaluation.metrics import Outcome
from ovd_trainer.evaluation.review import NOTHING, review
from ovd_trainer.evaluation.thresholds import calibrate
from ovd_trainer.inference.finding import Found
from ovd_trainer.inference.rule import Rule, rival_groups
from tests.trainer.samples import NAMES, random_records, write_shards

UNCHOSEN = Calibration([ClassSet(NAMES, NAMES)])


def rule_of(calibration):
    thresholds = np.array([calibration.thresholds.get(name, 0.3) for name in NAMES], np.float32)
    return Rule(list(NAMES), thresholds, *rival_groups(NAMES, calibration, None), calibration.overlap)


def found_of(rows):
    """From rows of a box, a score and a class."""
    table = np.array([[*box, score, row] for box, score, row in rows], np.float32).reshape(-1, 6)
    table = table[np.argsort(-table[:, 4])]
    return Found(table[:, :4], table[:, 4], table[:, 5].astype(np.int64))


def record_of(objects, crowds=()):
    items = [
        ObjectRecord(str(number), [NAMES[row]], [row], tuple(box), crowd=number in crowds)
        for number, (box, row) in enumerate(objects)
    ]
    return ImageRecord("1", "1.png", 1000, 1000, items)


@pytest.mark.parametrize("seed", range(10))
def test_right_and_false_are_as_in_pycocotools(seed):
    rng = np.random.default_rng(seed)
    objects = [(rng.uniform(20, 60, 4).tolist(), int(rng.integers(2))) for _ in range(8)]
    record = record_of(objects, crowds=[seed])
    found = found_of((rng.uniform(15, 70, 4), rng.random(), rng.integers(2)) for _ in range(40))
    truth = COCO()
    truth.dataset = {"info": {}, "images": [{"id": 1}], "categories": [{"id": 0}, {"id": 1}]}
    truth.dataset["annotations"] = [
        {
            "id": number + 1,
            "image_id": 1,
            "category_id": row,
            "bbox": box,
            "area": 1,
            "iscrowd": number == seed,
        }
        for number, (box, row) in enumerate(objects)
    ]
    truth.createIndex()
    results = np.column_stack([np.ones(40), found.boxes, found.scores, found.queries])
    reference = COCOeval(truth, truth.loadRes(results), "bbox")
    reference.params.areaRng = reference.params.areaRng[:1]
    reference.evaluate()
    matches = match(found, truth_of(record, None))
    for each in filter(None, reference.evalImgs):
        pairs = zip(each["dtMatches"][0], each["dtIgnore"][0], strict=True)
        expected = [IGNORED if is_ignored else number - 1 for number, is_ignored in pairs]
        assert matches[np.array(each["dtIds"]) - 1].tolist() == expected


def simulated(images, seed):
    """A detector that is sure of itself by a different margin for each class, and echoes its boxes."""
    rng = np.random.default_rng(seed)
    outcomes = []
    for _ in range(images):
        objects = [((100 * place, 0, 50, 50), int(rng.integers(4))) for place in range(6)]
        rows = []
        for box, row in objects:
            score = 1 / (1 + np.exp(-rng.normal(row - 1, 0.6)))
            clutter = 1 / (1 + np.exp(-rng.normal(row - 2.5, 0.6)))
            rows += [
                (box, score, row),
                (box, 0.9 * score, (row + 1) % 4),
                ((box[0], 500, 50, 50), clutter, row),
            ]
        outcomes.append(Outcome(record_of(objects), found_of(rows)))
    return outcomes


def test_chosen_thresholds_hold_on_fresh_images():
    chosen = calibrate(UNCHOSEN, rule_of(UNCHOSEN), simulated(100, 0), None)
    ideal = Calibration(UNCHOSEN.class_sets, {n: 1 / (1 + np.exp(1.75 - row)) for row, n in enumerate(NAMES)})
    fresh = simulated(200, 1)
    figures = review(fresh, rule_of(chosen), None).figures()
    assert figures["F1"] > review(fresh, rule_of(ideal), None).figures()["F1"] - 0.02
    assert figures["F1"] > figures["best_F1"] + 0.05


def test_nothing_is_chosen_when_nothing_was_found():
    outcomes = [Outcome(each.record, found_of([])) for each in simulated(2, 0)]
    assert calibrate(UNCHOSEN, rule_of(UNCHOSEN), outcomes, None) == UNCHOSEN


def test_a_review_names_each_mistake_once():
    boxes = [(100 * place, 0, 50, 50) for place in range(4)]
    record = record_of([(boxes[0], 0), (boxes[1], 1), (boxes[2], 2)])
    found = found_of([(boxes[0], 0.9, 0), (boxes[1], 0.8, 0), (boxes[2], 0.1, 2), (boxes[3], 0.7, 3)])
    result = review([Outcome(record, found)], rule_of(UNCHOSEN), None)
    assert result.confusions == {(0, 0): 1, (1, 0): 1, (2, NOTHING): 1, (NOTHING, 3): 1}
    assert [result.figures()[name] for name in ("precision", "recall")] == pytest.approx([1 / 3, 1 / 3])
    assert (result.false[0].reason, result.missed[0].reason) == ("the wrong class", "taken for another class")


def test_classes_that_share_objects_in_training_may_share_a_box(tmp_path):
    records = random_records(20, captions=0)
    for item in (item for record in records for item in record.objects if item.names == ["red"]):
        item.classes.append(NAMES.index("blue"))
    calibration = Calibration([read_class_set(write_shards(tmp_path, records))])
    found = found_of(((0, 0, 9, 9), 0.9 - row / 10, row) for row in range(4))
    assert [NAMES[row] for row in rule_of(calibration).apply(found).queries] == ["red", "blue"]


def test_a_run_stores_its_thresholds(trained):
    calibration = Checkpoint(trained).header.calibration
    assert calibration.thresholds and calibration.thresholds.keys() == calibration.labels().keys()
