"""What `evaluate` and validation show: the table, report.html and TensorBoard's pictures."""

import io
import json
from pathlib import Path

import pytest
from PIL import Image
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from tests.browser import open_page
from tests.trainer.samples import NAMES, paint, random_records, write_shards

HOSTILE = '<img src=x onerror="document.title=1">{{ 7*7 }}'


@pytest.fixture
def evaluated(command, trained):
    """The memorised images, with one label changed to an unknown class, and one box moved off its object."""
    pictures = {each.id: paint(each) for each in random_records(5, captions=0, seed=1)}
    records = random_records(5, captions=0, seed=1)
    records[0].objects[0].classes = [4]
    records[1].objects[0].bbox = (0, 0, 2, 2)
    write_shards("changed", records, picture=lambda record: pictures[record.id], names=[*NAMES, HOSTILE])
    assert command("evaluate", trained, "--shards", "changed", "--out", "scores") == 0
    return json.loads(Path("scores/metrics.json").read_text())


def test_the_table_has_a_row_for_each_class(capsys, evaluated):
    lines = capsys.readouterr().out.splitlines()
    assert lines[0].split() == ["class", "objects", "AP", "AP50", "threshold", "precision", "recall", "F1"]
    for each in evaluated["per_class"]:
        (line,) = (line for line in lines if line.startswith(each["name"][:20]))
        assert line.split()[-7:-4] == [str(each["objects"]), f"{each['AP']:.3f}", f"{each['AP50']:.3f}"]


def test_the_report_in_a_browser(evaluated, tmp_path):
    page = Path("scores/report.html").resolve()
    assert str(tmp_path.parent) not in page.read_text()

    with open_page(page) as tab:
        assert tab.title().endswith("on changed") and HOSTILE in tab.inner_text("#classes")
        assert tab.locator("#false img").count() and tab.locator("#missed img").count()
        assert tab.evaluate("[...document.images].every(image => image.naturalWidth > 0)")
        assert tab.locator(".chart polyline").first.bounding_box()["width"] > 50
        rows = tab.locator("#matrix tbody tr").all()[:-1]
        counted = sum(int(cell or 0) for row in rows for cell in row.locator("td").all_inner_texts())
        assert counted == sum(each["objects"] for each in evaluated["per_class"])


def test_tensorboard_gets_pictures_of_predictions(trained):
    events = EventAccumulator(str(trained / "tensorboard")).Reload()
    assert len(events.Tags()["images"]) == 5 and "detect/F1" in events.Tags()["scalars"]
    picture = Image.open(io.BytesIO(events.Images("predictions/1")[-1].encoded_image_string))
    assert picture.size == (96, 64)
