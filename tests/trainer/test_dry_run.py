import re

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from ovd_manifests.errors import UserError
from ovd_manifests.store import Store
from ovd_trainer.checkpoint import saved_names
from ovd_trainer.recipe import load_recipe
from ovd_trainer.training.dry_run import first_sights, forecast_training
from ovd_trainer.training.loop import train
from tests.trainer.samples import CPU, tiny_options, tiny_recipe


def test_it_foretells_the_disk_and_leaves_nothing(command, clip_shards, tmp_path, capsys):
    settings = ["steps=3", "run.evaluate_every=2", "run.keep_checkpoints=1"]
    shards = ["--shards", clip_shards.url, "--val-shards", clip_shards.url]
    assert command("train", "demo", *shards, *tiny_options(*settings), "--dry-run") == 0
    text = capsys.readouterr().out
    assert not list(tmp_path.iterdir())
    assert "for 3 steps of 4 images" in text and "for 2 times 5 images" in text and "cache" not in text
    out = Store(tmp_path / "real")
    train(tiny_recipe(*settings), clip_shards, out, CPU)
    foretold = 1e6 * float(re.search(r"disk: ([\d.]+)MB", text)[1])
    assert foretold == pytest.approx(2 * out.file_info(saved_names(out)[0]).size, rel=0.15)

    before = out.sizes("checkpoints")
    assert "are done already" in forecast_training(tiny_recipe(*settings), clip_shards, out, CPU)
    assert "for 2 steps of" in forecast_training(tiny_recipe("steps=5"), clip_shards, out, CPU)
    assert out.sizes("checkpoints") == before


def test_it_refuses_what_the_run_would(shards, tmp_path):
    out = Store(tmp_path)
    with pytest.raises(UserError, match="needs --corpus"):
        forecast_training(tiny_recipe("occ.weight=1"), shards, out, CPU)
    out.write("checkpoints/step-00000001.safetensors", b"mine")
    with pytest.raises(UserError, match="is in the way"):
        forecast_training(tiny_recipe(), shards, out, CPU)


def test_a_frozen_tower_is_timed_with_and_without_its_cache(shards, tiny_owl, tmp_path):
    sizes = ["augment.short_sides=[96]", "augment.max_side=96", "batch=1", "model.crops=2"]
    recipe = load_recipe("finetune", [f"model.pretrained={tiny_owl}", *sizes])
    text = forecast_training(recipe, shards, Store(tmp_path), CPU)
    assert re.search(r"training: [\d.,]+ images/s at first sight and [\d.,]+ from the feature cache", text)


@given(st.integers(1, 3000), st.integers(1, 500), st.integers(0, 600))
def test_first_sights_are_those_of_a_simulated_cache(visits, views, room):
    kept = set()
    misses = 0
    for view in np.random.default_rng(0).integers(views, size=visits):
        misses += view not in kept
        if len(kept) < room:
            kept.add(view)
    assert first_sights(visits, views, room) == pytest.approx(misses, abs=2 * visits**0.5)
