"""Commands that must be right without any further setting."""

import json
from pathlib import Path

import pytest
import torch

from ovd_corpus.clip_files import clip_reference
from ovd_manifests.errors import UserError
from ovd_manifests.store import Store
from ovd_trainer.checkpoint import Checkpoint
from ovd_trainer.models.parts import backbones
from ovd_trainer.training.loop import train
from tests.tiny_models import write_tiny_clip
from tests.trainer.open_samples import OFF, open_recipe
from tests.trainer.samples import CPU, WIDTH, random_records, write_shards


def test_frozen_clip_learns_the_same_with_any_micro_batch(inputs, tmp_path):
    for size in (1, 2):
        recipe = open_recipe("frozen_clip", *OFF, f"run.micro_batch={size}")
        train(recipe, inputs[0], Store(tmp_path / str(size)), CPU)
    torch.testing.assert_close(*(Checkpoint(tmp_path / size).tensors("model") for size in "12"))


def test_frozen_clip_refuses_another_encoder_of_the_same_width(inputs, tmp_path, monkeypatch):
    other = write_tiny_clip(tmp_path / "other", seed=1)
    monkeypatch.setitem(backbones.CLIPS, "clip-small", (other, (1, 1, 1, 1), 4, WIDTH))
    monkeypatch.setattr(backbones.ClipBackbone, "published", lambda self: self.body.state_dict())
    recipe = open_recipe("frozen_clip", *OFF, "steps=1", "model.backbone.pretrained=true")
    with pytest.raises(UserError, match="but the shards were embedded with"):
        train(recipe, inputs[0], Store(tmp_path / "out"), CPU)
    own = write_shards(tmp_path / "own", random_records(2), encoder=clip_reference(other))
    assert train(recipe, own, Store(tmp_path / "out"), CPU)


def test_lvis_is_scored_with_300_detections_whatever_the_recipe_keeps(command, trained):
    write_shards("lvis", random_records(1), benchmark="lvis")
    assert command("evaluate", trained, "--shards", "lvis", "--out", "out", "--set", "model.queries=100") == 0
    assert Checkpoint(trained).recipe().test.detections == 10
    assert len(json.loads(Path("out/results.json").read_text())) == 300
