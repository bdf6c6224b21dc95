import re
import sys

import pytest
import torch

from ovd_manifests import cli
from ovd_pipeline.captioning.smolvlm import SmolVLM
from ovd_pipeline.cli import app
from ovd_pipeline.doctor import random_captioner


@pytest.fixture
def doctor(monkeypatch):
    """Runs it on the processor with a small vocabulary, and returns its exit status or error message."""
    monkeypatch.setattr("ovd_corpus.machine.default_device", lambda: torch.device("cpu"))
    monkeypatch.setattr(random_captioner, "VOCABULARY", 2048)

    def run(setting="captions_per_object=1"):
        monkeypatch.setattr(
            sys, "argv", ["ovd-pipeline", "doctor", "--set", setting, "--set", "max_tokens=4"]
        )
        with pytest.raises(SystemExit) as ending:
            cli.run(app)  # `main` would end this process, if an earlier test has started Ray
        return ending.value.code

    return run


def test_the_doctor_reports_the_machine_the_paths_and_both_rates(doctor, capsys):
    assert doctor() == 0
    report = capsys.readouterr().out
    assert torch.__version__ in report and re.search("whole captioner +used: relative error", report)
    ours, theirs = (float(rate.replace(",", "")) for rate in re.findall(r"([\d.,]+) objects/s", report))
    assert float(re.search(r"ratio +([\d.]+)", report)[1]) == pytest.approx(ours / theirs, rel=0.05)


def test_the_doctor_fails_on_a_captioner_that_sees_nothing(doctor, monkeypatch, capsys):
    monkeypatch.setattr(SmolVLM, "see", lambda _, squares: torch.zeros(len(squares), 64, 576))
    assert "disagreed with its plain form" in doctor()
    assert re.search("whole captioner +disagreed", capsys.readouterr().out)


def test_another_captioner_is_sent_to_the_dry_run(doctor):
    assert "--dry-run" in doctor("captioner=mine")
