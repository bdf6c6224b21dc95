"""`finetune` on a tiny OWL: what it learns, what it leaves alone, and what it stores."""

import json
import shutil

import numpy as np
import pytest
import torch

from ovd_manifests.errors import UserError
from ovd_manifests.store import Store
from ovd_trainer.checkpoint import BEST, Checkpoint
from ovd_trainer.data.batches import pad_images
from ovd_trainer.data.views import decode
from ovd_trainer.pretrained import open_model
from ovd_trainer.recipe import load_recipe
from ovd_trainer.training.additions import OtherInputs
from ovd_trainer.training.loop import train
from ovd_trainer.training.validation import Validator
from tests.trainer.open_samples import write_corpus
from tests.trainer.owl_samples import only, owl_recipe
from tests.trainer.samples import CPU, NAMES, paint, random_records, write_shards


@torch.no_grad()
def raw_scores(name, queries):
    saved = open_model(name)
    model = saved.model(saved.recipe(["run.precision=float32"])).eval()
    records = random_records(4, seed=5)
    images = pad_images([np.array(decode(paint(each), each)) for each in records])
    return model.predict(images, model.pretrained(images), model.text.queries(queries)).scores


def test_it_learns_its_classes(tuned):
    assert json.loads((tuned / "metrics.json").read_text())["bbox"]["AP50"] > 0.8


def test_other_queries_get_exactly_the_pretrained_scores(tuned, tiny_owl):
    others = ["blue", "zebra", "infrared", "very red"]
    torch.testing.assert_close(raw_scores(tuned, others), raw_scores(tiny_owl, others), atol=0, rtol=0)


def test_a_score_does_not_depend_on_the_other_queries(tuned):
    queries = ["red", "zebra", "green"]
    alone = torch.cat([raw_scores(tuned, [each]) for each in queries], dim=-1)
    assert alone[..., 0].max() > 0.3
    torch.testing.assert_close(raw_scores(tuned, queries), alone)


def test_a_class_is_known_however_it_is_typed(tuned):
    scores = raw_scores(tuned, ["red", "Red", "a red", "reds"])
    torch.testing.assert_close(scores, scores[..., :1].expand_as(scores))


def test_init_adds_classes_and_keeps_the_earlier_ones(tuned, tiny_owl, tmp_path):
    blue = write_shards(tmp_path / "blue", only({"blue"}, random_records(10, 0)))
    assert train(owl_recipe(tiny_owl, "steps=8"), blue, Store(tmp_path / "run"), CPU, init=str(tuned))
    before = raw_scores(tuned, NAMES)
    after = raw_scores(tmp_path / "run", NAMES)
    assert [torch.equal(before[..., row], after[..., row]) for row in range(4)] == [True, True, False, True]


def test_a_checkpoint_holds_no_published_weights(tuned):
    assert all(name.startswith("experts.") for name in Checkpoint(tuned).tensors("model"))


@pytest.mark.parametrize("tune", ["class_head", "whole"])
def test_tuning_the_pretrained_parts_is_stored_and_survives_a_further_run(
    tiny_owl, red_and_green, tmp_path, tune
):
    first = tmp_path / "first"
    assert train(owl_recipe(tiny_owl, "steps=3", f"model.tune={tune}"), red_and_green, Store(first), CPU)
    assert any(".tower." in name for name in Checkpoint(first).tensors("model")) == (tune == "whole")
    changed = raw_scores(first, ["zebra"])
    assert not torch.equal(changed, raw_scores(tiny_owl, ["zebra"]))
    assert train(
        owl_recipe(tiny_owl, "steps=2"), red_and_green, Store(tmp_path / "next"), CPU, init=str(first)
    )
    assert torch.equal(changed, raw_scores(tmp_path / "next", ["zebra"]))


@pytest.mark.parametrize("addition", ["goat={weight: 1, clusters: 3}", "occ={weight: 0.5, threshold: 0}"])
def test_goat_and_occ_take_a_corpus_in_its_own_text_space(tiny_owl, red_and_green, tmp_path, addition):
    header = open_model(tiny_owl).header
    corpus = write_corpus(tmp_path / "corpus", header.text_encoder, width=header.text_width)
    scores = []
    for name, settings in (("plain", []), ("added", [addition])):
        recipe = owl_recipe(tiny_owl, "steps=3", "model.tune=class_head", *settings)
        assert train(recipe, red_and_green, Store(tmp_path / name), CPU, others=OtherInputs(corpus=corpus))
        scores.append(raw_scores(tmp_path / name, ["zebra"]))
    assert not torch.equal(*scores)
    foreign = OtherInputs(corpus=write_corpus(tmp_path / "foreign", red_and_green.text_encoder))
    with pytest.raises(UserError, match="--set text_encoder="):
        train(recipe, red_and_green, Store(tmp_path / "refused"), CPU, others=foreign)


def test_resuming_and_caching_change_nothing(tiny_owl, red_and_green, tmp_path):
    settings = ["steps=6", "run.checkpoint_every=3"]
    whole = tmp_path / "whole"
    assert train(owl_recipe(tiny_owl, *settings), red_and_green, Store(whole), CPU)
    resumed = shutil.copytree(whole, tmp_path / "resumed")
    (resumed / "checkpoints" / "step-00000006.safetensors").unlink()
    assert train(owl_recipe(tiny_owl, *settings, "run.cache_megabytes=0"), red_and_green, Store(resumed), CPU)
    torch.testing.assert_close(Checkpoint(resumed).tensors("model"), Checkpoint(whole).tensors("model"))


def test_a_run_stands_for_its_best_checkpoint(tiny_owl, red_and_green, tmp_path, monkeypatch):
    precisions = iter([0.1, 0.5, 0.3, 0.2])
    monkeypatch.setattr(Validator, "_report", lambda *_: {"bbox/AP": next(precisions)})
    assert train(owl_recipe(tiny_owl, "steps=8"), red_and_green, Store(tmp_path), CPU, red_and_green)
    assert Checkpoint(tmp_path).header.step == 4
    assert Checkpoint(tmp_path, latest=True).header.step == 8
    assert train(owl_recipe(tiny_owl, "steps=10"), red_and_green, Store(tmp_path), CPU)
    assert Checkpoint(tmp_path).header.step == 10 and not (tmp_path / BEST).exists()


def test_the_schedule_grows_with_the_dataset_and_gives_way_to_a_setting():
    steps = [load_recipe("finetune").sized_for(images).steps for images in (10, 1000, 100_000)]
    assert 100 < steps[0] < steps[1] < steps[2]
    sized = load_recipe("finetune", ["steps=40"]).sized_for(1000)
    assert (sized.steps, sized.run.evaluate_every) == (40, 10)


def test_another_kind_of_detector_is_refused_as_a_start(trained, tiny_owl, red_and_green, tmp_path):
    with pytest.raises(UserError, match="is a deformable_detr detector, but the recipe's is owl"):
        train(owl_recipe(tiny_owl), red_and_green, Store(tmp_path / "run"), CPU, init=str(trained))


@pytest.mark.parametrize("verb", ["evaluate", "objectness"])
def test_a_published_model_needs_no_training(command, tiny_owl, red_and_green, tmp_path, verb):
    assert command(verb, tiny_owl, "--shards", red_and_green.url, "--out", "scores") == 0
    assert list((tmp_path / "scores").glob("*.json"))
