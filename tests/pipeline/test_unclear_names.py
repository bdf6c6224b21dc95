"""`inspect` points out class names that a captioner will misread."""

import re
import shlex

import pytest

from ovd_manifests.store import Store
from ovd_pipeline.reports.inspection import inspect_dataset
from ovd_pipeline.reports.unclear_names import doubt_about
from tests.pipeline.helpers import coco, spec_of, write_coco


@pytest.mark.parametrize(
    ("reason", "names"),
    [
        ("abbreviated", ["RBC", "WBC", "rbc", "PPE vest"]),
        ("absent", ["NO-Hardhat", "without mask"]),
        ("one word", ["black-pawn", "trafficLight"]),
        ("code", ["0", "class1", "D00"]),
        ("English", ["licenseplate", "Hund", "杯子"]),
        ("without naming", ["ripe", "damaged", "with mask"]),
    ],
)
def test_unclear_names(reason, names):
    assert all(reason in doubt_about(name).reason for name in names)


def test_plain_names_pass():
    names = ["Platelets", "t-shirt", "TV", "PERSON", "Safety Cone", "café", "speed limit 50", "orange"]
    assert [name for name in names if doubt_about(name)] == []


def test_the_options_that_inspect_offers_mend_the_names(tmp_path):
    labels = ("black-pawn", "white.king", "it's $(no) hat=", "cup")
    dataset = write_coco(tmp_path / "set", coco(names=labels))
    said = inspect_dataset(spec_of(dataset), Store(tmp_path / "out"))
    assert "may misread: 3" in said and "--set subject=" in said
    options = [shlex.split(text) for text in re.findall(r"--set (.?names.*)", said)]
    overrides = [option.replace("WHAT IS SEEN", "bare head") for (option,) in options]
    said = inspect_dataset(spec_of(dataset, *overrides, "subject=chess"), Store(tmp_path / "out"))
    assert "black pawn 2, white king 2, bare head 1, cup 1" in said and "--set" not in said
