"""Pre-labels, as other people's readers and each format's rules see them."""

import json
from pathlib import Path
from urllib.parse import parse_qs, urlsplit
from xml.etree import ElementTree

import numpy as np
import pytest
import supervision
from PIL import Image
from pycocotools.coco import COCO

from ovd_manifests.store import Store
from ovd_trainer import Detector
from tests.trainer.samples import paint, random_records

ODD = 'a "hat" <b> & no: #1'


@pytest.fixture
def expected(command, trained):
    """By the stem of each image's copy: its size, and the labels and corners of its boxes."""
    records = random_records(5, captions=0, seed=1)
    for name, number in (("plain.png", 0), ("a&b #1.png", 1), ("day/plain.png", 2), ("empty.png", 4)):
        Store("photos").write(name, paint(records[number]))
    exif = Image.Exif()
    exif[0x0112] = 6
    with Image.open("photos/plain.png") as picture:
        picture.transpose(Image.Transpose.ROTATE_90).save("photos/turned.jpg", exif=exif, quality=98)
        picture.save("photos/web.webp", lossless=True)
    detector = Detector(trained)
    paths = {str(path.relative_to("photos").with_suffix("")): path for path in Path("photos").rglob("*.*")}
    results = {name.replace("/", "-"): detector.detect(path) for name, path in paths.items()}
    assert results["turned"] and not results["empty"]
    return {name: (each.image.size, [one.query for one in each], each.xyxy) for name, each in results.items()}


def assert_holds(expected, images, tolerance=0.05):
    """`images` has each one's path, labels and corners."""
    assert sorted(Path(path).stem for path, _, _ in images) == sorted(expected)
    for path, labels, corners in images:
        size, true_labels, true_corners = expected[Path(path).stem]
        with Image.open(path) as image:
            assert (image.size, dict(image.getexif())) == (size, {}) and image.format in ("JPEG", "PNG")
        assert labels == true_labels
        assert np.reshape(corners, (-1, 4)) == pytest.approx(true_corners, abs=tolerance)


def listed(dataset):
    return [
        (path, [dataset.classes[each] for each in found.class_id], found.xyxy)
        for path, found in dataset.annotations.items()
    ]


def test_coco_by_pycocotools_and_supervision(command, trained, expected):
    assert command("detect", trained, "photos", "--format", "coco") == 0
    coco = COCO("out/coco/annotations.json")
    assert len(coco.anns) == sum(len(labels) for _, labels, _ in expected.values()) and 0 not in coco.anns
    dataset = supervision.DetectionDataset.from_coco("out/coco/images", "out/coco/annotations.json")
    assert_holds(expected, listed(dataset))
    assert Path("out/coco/images/plain.png").read_bytes() == Path("photos/plain.png").read_bytes()


def test_yolo_by_supervision(command, trained, expected):
    assert command("detect", trained, "photos", "--format", "yolo") == 0
    parts = (f"out/yolo/{name}" for name in ("images", "labels", "data.yaml"))
    dataset = supervision.DetectionDataset.from_yolo(*parts)
    assert_holds(expected, listed(dataset))
    assert Path("out/yolo/classes.txt").read_text().splitlines() == dataset.classes


def test_label_studio_by_its_rules(command, trained, expected):
    assert command("detect", trained, "photos", "--format", "label-studio") == 0
    out = Path("out/label-studio")
    config = ElementTree.parse(out / "config.xml")
    control = config.find("RectangleLabels")
    assert (config.find("Image").get("name"), config.find("Image").get("value")) == ("image", "$image")
    images = []
    for task in json.loads((out / "tasks.json").read_text()):
        path = out / parse_qs(urlsplit(task["data"]["image"]).query)["d"][0]
        labels = []
        corners = []
        for region in task["predictions"][0]["result"]:
            assert (region["from_name"], region["to_name"]) == (control.get("name"), control.get("toName"))
            box = region["value"]
            percentages = [box["x"], box["y"], box["x"] + box["width"], box["y"] + box["height"]]
            corners.append(
                np.multiply(percentages, 2 * [region["original_width"], region["original_height"]])
            )
            labels += box["rectanglelabels"]
        assert set(labels) <= {label.get("value") for label in control}
        images.append((path, labels, np.array(corners) / 100))
    assert_holds(expected, images)


def test_queries_stay_text_and_a_new_format_replaces_the_old(command, trained, expected):
    arguments = ["detect", trained, "photos/plain.png", "--out", "set", "--query", ODD, "yes", "--format"]
    assert command(*arguments, "label-studio") == 0
    assert [label.get("value") for label in ElementTree.parse("set/config.xml").iter("Label")] == [ODD, "yes"]
    assert command(*arguments, "yolo") == 0
    dataset = supervision.DetectionDataset.from_yolo("set/images", "set/labels", "set/data.yaml")
    assert dataset.classes == [ODD, "yes"] and not Path("set/tasks.json").exists()


def test_corrected_labels_are_never_replaced(command, trained, expected):
    assert command("detect", trained, "photos", "--format", "yolo") == 0
    corrected = Path("out/yolo/labels/empty.txt")
    corrected.write_text("0 0.5 0.5 0.1 0.1\n")
    assert "labels/empty.txt is in the way" in command("detect", trained, "photos", "--format", "yolo")
    assert corrected.read_text() == "0 0.5 0.5 0.1 0.1\n" and Path("out/yolo/data.yaml").exists()
