"""FG-OVD's protocol, on detections written by hand."""

import numpy as np
import pytest

from ovd_manifests.records import ImageRecord, ObjectRecord
from ovd_trainer.evaluation.fg_ovd import ask_in_groups
from ovd_trainer.inference.finding import Found

ON = (10, 10, 40, 40)
OFF = (60, 60, 20, 20)
TRUE = 0
FALSE = 1
UNRELATED = 2
RECORD = ImageRecord("1", "1.jpg", 99, 99, [ObjectRecord("1", ["red"], [TRUE], ON, negative_classes=[FALSE])])


def detector(*detections):
    """It answers with those of the detections, given best first, whose class was asked for."""

    def find(rows):
        boxes, scores, classes = zip(*(each for each in detections if each[2] in rows), strict=True)
        queries = [rows.index(each) for each in classes]
        return Found(np.array(boxes, np.float32), np.array(scores, np.float32), np.array(queries))

    return find


@pytest.mark.parametrize(
    ("detections", "is_hit"),
    [
        ([(ON, 0.9, TRUE), (ON, 0.8, FALSE)], True),
        ([(ON, 0.9, UNRELATED), (ON, 0.8, TRUE)], True),
        ([(ON, 0.9, FALSE), (ON, 0.8, TRUE)], False),
        ([(OFF, 0.9, TRUE), (ON, 0.8, TRUE)], False),
        ([(ON, 0.9, TRUE), (ON, 0.9, FALSE)], False),
    ],
)
def test_top_1_needs_the_true_text_on_the_true_box(detections, is_hit):
    assert ask_in_groups(RECORD, detector(*detections))[1] == [is_hit]


def test_a_box_keeps_only_its_best_text():
    found, _ = ask_in_groups(RECORD, detector((ON, 0.9, FALSE), (ON, 0.8, TRUE), (OFF, 0.7, TRUE)))
    assert found.queries.tolist() == [FALSE, TRUE]
    assert found.boxes.tolist() == [list(ON), list(OFF)]
