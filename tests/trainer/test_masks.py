import json
import random

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image
from pycocotools import mask as reference
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

from ovd_manifests.classes import ClassRecord
from ovd_manifests.records import ImageRecord, ObjectRecord
from ovd_trainer.data.masks import mask_in_box
from ovd_trainer.data.views import random_view
from ovd_trainer.evaluation.metrics import Outcome, results_json, score
from ovd_trainer.inference.finding import Found
from ovd_trainer.models.centernet2.masks import paste_masks, reframe
from ovd_trainer.recipe import AugmentSettings
from tests.trainer.open_samples import masked_records
from tests.trainer.samples import NAMES

TRIANGLE = [20, 10, 100, 70, 20, 70]


@settings(max_examples=25)
@given(st.integers(0, 999), st.booleans())
def test_a_mask_follows_the_pixels_through_jitter_and_back(seed, run_length):
    (rle,) = reference.frPyObjects([TRIANGLE], 80, 120)
    stored = rle | {"counts": rle["counts"].decode()} if run_length else [TRIANGLE]
    item = ObjectRecord("", ["red"], [0], (20, 10, 80, 60), segmentation=stored)
    view = random_view(120, 80, AugmentSettings(max_side=128, jitter=(0.7, 2)), random.Random(seed))
    seen = view.render(Image.fromarray(255 * reference.decode(rle)).convert("RGB"))[..., 0] > 127
    mask = torch.tensor(mask_in_box(item, ImageRecord("", "", 120, 80, [item]), view) / 255)
    (pasted,) = paste_masks(mask[None], view.move_boxes(np.array([item.bbox])), view.size)
    assert (reference.decode(pasted) != seen).sum() <= 0.05 * seen.sum() + 20


def test_a_target_is_the_part_of_the_mask_that_its_region_sees():
    mask, box = torch.zeros(1, 8, 8), torch.tensor([[10.0, 20, 18, 28]])
    mask[:, :4] = 1
    seen = reframe(mask, box, torch.tensor([[14.0, 20, 22, 28]]), 2, 2)
    assert seen.tolist() == [[[1, 0], [0, 0]]]


def test_mask_ap_is_pycocotools_on_the_images_that_have_masks():
    torch.manual_seed(0)
    records, classes = (
        masked_records(12),
        [ClassRecord(str(row), name, name) for row, name in enumerate(NAMES)],
    )
    records[0].objects[0].segmentation = {"size": [1, 1], "counts": [0, 1]}  # not its image's size
    crowd = records[1].objects[0]
    crowd.crowd, crowd.segmentation = True, {"size": [80, 64], "counts": [900, 50, 80 * 64 - 950]}
    outcomes = []
    for record in records:
        boxes = np.array([item.bbox for item in record.objects] + [(1, 1, 9, 9)], np.float32)
        masks = torch.stack([torch.ones(28, 28).tril(int(torch.randint(-6, 9, ()))) for _ in boxes])
        pasted = paste_masks(
            masks, np.hstack([boxes[:, :2], boxes[:, :2] + boxes[:, 2:]]), (record.width, record.height)
        )
        queries = np.array([item.classes[0] for item in record.objects] + [0])
        outcomes.append(Outcome(record, Found(boxes, torch.rand(len(boxes)).numpy(), queries, pasted)))
    metrics, results = score(outcomes, classes, None), json.loads(b"".join(results_json(outcomes, classes)))

    objects = [(int(record.id), item) for record in records[1:] for item in record.objects]
    truth = COCO()
    truth.dataset = {
        "info": {},
        "images": [{"id": int(each.id), "width": each.width, "height": each.height} for each in records[1:]],
        "categories": [{"id": row} for row in range(len(NAMES))],
        "annotations": [
            {"id": n, "image_id": image, "category_id": item.classes[0], "iscrowd": int(item.crowd)}
            | {"segmentation": item.segmentation, "area": item.bbox[2] * item.bbox[3]}
            for n, (image, item) in enumerate(objects, 1)
        ],
    }
    truth.createIndex()
    rows = [{key: row[key] for key in row.keys() - {"bbox"}} for row in results if row["image_id"] != 1]
    evaluation = COCOeval(truth, truth.loadRes(rows), "segm")
    evaluation.evaluate()
    evaluation.accumulate()
    evaluation.summarize()
    assert metrics["segm_images"] == 11 and 0.1 < evaluation.stats[0] < 0.9
    assert [metrics["segm"][name] for name in ("AP", "AP50", "AP75", "APs")] == pytest.approx(
        evaluation.stats[:4]
    )
