"""What `detect` writes for a labelling tool is a dataset that the pipeline reads."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest

from tests.pipeline.helpers import image_bytes, picture, read, write

QUERIES = ["cup", "no", 'a "hat" & <b>: #1', "result"]


@pytest.mark.parametrize(
    ("form", "entries"),
    [
        ("coco", ["annotations.json"]),
        ("yolo", ["data.yaml", "classes.txt"]),
        ("label-studio", ["tasks.json"]),
    ],
)
def test_prelabels_are_read_with_their_images(command, tiny_owl, form, entries):
    names = ["a.jpg", "train/images/a.jpg", "val/a b&c%20 #1?.png", "labels.jpg", "0a1b2c3d-a.jpg", "été.jpg"]
    for seed, name in enumerate(names):  # each has a size of its own, and the second is turned
        write(f"photos/{name}", image_bytes(picture(seed, (64 + seed, 48)), orientation=6 * (seed == 1)))
    options = ["--format", form, "--threshold", 0, "--out", "made"]
    assert command("detect", tiny_owl, "photos", "--query", *QUERIES, *options) == 0
    rows = json.loads(Path("made/detections.json").read_text())
    expected = {
        (row["width"], row["height"]): [d for d in row["detections"] if min(d["bbox"][2:]) > 0]
        for row in rows
    }
    shutil.rmtree("photos")
    Path("made").rename("moved")
    for entry in ("", *entries):
        records, skips = read(Path("moved", entry), "max_lost=1", with_captions=False)
        assert len(records) == len(names) and {skip.reason for skip in skips} <= {"degenerate box"}
        for record in records:
            detections = expected[record.width, record.height]
            assert detections and [o.names[0] for o in record.objects] == [d["query"] for d in detections]
            boxes = np.array([item.bbox for item in record.objects])
            assert boxes == pytest.approx(np.array([each["bbox"] for each in detections]), abs=0.02)
