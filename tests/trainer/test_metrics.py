"""The evaluator against pycocotools and lvis, which read the results.json that it writes."""

import copy
import json
import sys
from unittest.mock import MagicMock

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

from ovd_manifests.classes import ClassRecord
from ovd_manifests.records import ImageRecord, ObjectRecord
from ovd_trainer.evaluation.metrics import Outcome, results_json, score, source_ids
from ovd_trainer.inference.finding import Found

COCO_NAMES = ["AP", "AP50", "AP75", "APs", "APm", "APl", "AR1", "AR10", "AR100", "ARs", "ARm", "ARl"]


def evaluate(truth, detections, benchmark=None, novel=()):
    """Our metrics and our results.json, for COCO-style inputs."""
    rows = {category["id"]: row for row, category in enumerate(truth["categories"])}
    classes = [
        ClassRecord(
            str(each["id"]), each["name"], "", novel=each["id"] in novel, frequency=each.get("frequency")
        )
        for each in truth["categories"]
    ]
    outcomes = []
    for image in truth["images"]:
        objects = [
            ObjectRecord(
                "", [""], [rows[each["category_id"]]], each["bbox"], each["area"], bool(each.get("iscrowd"))
            )
            for each in truth["annotations"]
            if each["image_id"] == image["id"]
        ]
        record = ImageRecord(str(image["id"]), "", image["width"], image["height"], objects)
        record.negative_classes = [rows[each] for each in image.get("neg_category_ids", [])]
        record.not_exhaustive_classes = [rows[each] for each in image.get("not_exhaustive_category_ids", [])]
        own = [each for each in detections if each["image_id"] == image["id"]]
        boxes, scores = (np.array([each[key] for each in own], np.float32) for key in ("bbox", "score"))
        queries = np.array([rows[each["category_id"]] for each in own], int)
        outcomes.append(Outcome(record, Found(boxes.reshape(-1, 4), scores, queries)))
    return score(outcomes, classes, benchmark), json.loads(b"".join(results_json(outcomes, classes)))


def pycocotools_figures(truth, results, categories=None):
    coco = COCO()
    coco.dataset = {"info": {}} | copy.deepcopy(truth)
    coco.createIndex()
    evaluation = COCOeval(coco, coco.loadRes(copy.deepcopy(results)), "bbox")
    evaluation.params.catIds = categories or evaluation.params.catIds
    evaluation.evaluate()
    evaluation.accumulate()
    evaluation.summarize()
    return {
        name: None if value < 0 else value for name, value in zip(COCO_NAMES, evaluation.stats, strict=True)
    }


def lvis_figures(path, results, monkeypatch):
    monkeypatch.setitem(sys.modules, "lvis.vis", MagicMock())  # only for drawing, and needs desktop OpenCV
    monkeypatch.setattr(np, "float", float, raising=False)
    from lvis import LVISEval

    evaluation = LVISEval(str(path), results, "bbox")
    evaluation.run()
    figures = evaluation.get_results().items()
    return {name: None if value < 0 else value for name, value in figures if name.startswith("AP")}


def random_truth(rng, images=6):
    ids = rng.permutation(200)[:images].tolist()
    boxes = rng.uniform(5, 130, (5 * images, 4)).round(1).tolist()
    annotations = [
        {
            "id": n,
            "image_id": int(rng.choice(ids[1:])),
            "category_id": int(rng.choice([0, 7, 3])),
            "bbox": box,
        }
        | {"area": 0.7 * box[2] * box[3], "iscrowd": int(rng.random() < 0.1)}
        for n, box in enumerate(boxes, 1)
    ]
    categories = [{"id": each, "name": f"class {each}"} for each in (7, 0, 3, 12)]
    return {
        "images": [{"id": each, "width": 300, "height": 300} for each in ids],
        "annotations": annotations,
        "categories": categories,
    }


def noisy_detections(truth, rng, false_per_image):
    """Shaken copies of the truth and false alarms, with many equal scores."""
    categories = [each["id"] for each in truth["categories"]]
    found = [
        (
            each["image_id"],
            each["category_id"],
            np.abs(each["bbox"] + rng.normal(0, 0.08, 4) * min(each["bbox"][2:])),
        )
        for each in truth["annotations"] * 2
    ]
    for image in truth["images"]:
        likely = (
            image.get("neg_category_ids", []) + image.get("not_exhaustive_category_ids", []) + categories[:9]
        )
        found += [
            (image["id"], int(each), rng.uniform(5, 200, 4)) for each in rng.choice(likely, false_per_image)
        ]
    return [
        {"image_id": image, "category_id": category, "bbox": box.tolist(), "score": round(rng.random(), 2)}
        for image, category, box in found
    ]


@settings(max_examples=10)
@given(st.integers(0, 10_000))
def test_coco_and_ov_coco_figures(seed):
    rng = np.random.default_rng(seed)
    truth = random_truth(rng)
    metrics, results = evaluate(truth, noisy_detections(truth, rng, 5), "ov_coco", novel=[0, 12])
    expected = pycocotools_figures(truth, results)
    expected["AP50_novel"] = pycocotools_figures(truth, results, [0, 12])["AP50"]
    expected["AP50_base"] = pycocotools_figures(truth, results, [3, 7])["AP50"]
    assert metrics["bbox"] == pytest.approx(expected, abs=1e-9)
    assert metrics["per_class"][0]["id"] == "7"
    assert metrics["per_class"][0]["AP"] == pytest.approx(pycocotools_figures(truth, results, [7])["AP"])


def test_lvis_figures_with_more_than_300_detections_an_image(tmp_path, monkeypatch):
    rng = np.random.default_rng(0)
    truth = random_truth(rng)
    for category, frequency in zip(truth["categories"], "rcff", strict=True):
        category["frequency"] = frequency
    for annotation in truth["annotations"]:
        del annotation["iscrowd"]
    for number, image in enumerate(truth["images"]):
        image |= {
            "neg_category_ids": [12] if number else [7, 3],
            "not_exhaustive_category_ids": [0][: number % 2],
        }
    (tmp_path / "truth.json").write_text(json.dumps(truth))
    metrics, results = evaluate(truth, noisy_detections(truth, rng, 400), "lvis")
    expected = lvis_figures(tmp_path / "truth.json", results, monkeypatch)
    assert {name: metrics["bbox"][name] for name in expected} == pytest.approx(expected, abs=1e-9)


def test_cocos_own_example(shared_data):
    truth = json.loads((shared_data / "eval/instances_val2014_100.json").read_text())
    detections = json.loads((shared_data / "eval/instances_val2014_fakebbox100_results.json").read_text())
    metrics, results = evaluate(truth, detections, "coco")
    assert round(metrics["bbox"]["AP"], 4) == 0.5046
    assert metrics["bbox"] == pytest.approx(pycocotools_figures(truth, results), abs=1e-9)


def test_the_lvis_sample(shared_data, monkeypatch):
    path = shared_data / "lvis/lvis_val_100.json"
    truth = json.loads(path.read_text())
    metrics, results = evaluate(truth, noisy_detections(truth, np.random.default_rng(0), 30), "lvis")
    expected = lvis_figures(path, results, monkeypatch)
    assert 0.1 < expected["AP"] < 0.9
    assert {name: metrics["bbox"][name] for name in expected} == pytest.approx(expected, abs=1e-9)


def test_no_detections_score_zero_and_no_truth_scores_nothing():
    truth = random_truth(np.random.default_rng(0))
    metrics, results = evaluate(truth, [])
    assert (metrics["bbox"]["AP"], results) == (0, [])
    metrics, _ = evaluate(truth | {"annotations": []}, noisy_detections(truth, np.random.default_rng(0), 1))
    assert (metrics["bbox"]["AP"], metrics["per_class"]) == (None, [])


def test_ids_become_integers_only_if_all_of_them_were():
    assert source_ids(["0", "12", "-3"]) == [0, 12, -3]
    assert source_ids(["12", "007"]) == ["12", "007"]
    assert source_ids(["12", "٣"]) == ["12", "٣"]
