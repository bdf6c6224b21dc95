"""Whole steps and runs of every detector, with GOAT, OCC, alignment and NCE."""

import json
import os
import socket
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

from ovd_corpus.loading import load_encoder
from ovd_corpus.neighbours import open_classifier
from ovd_manifests.classes import ClassRecord
from ovd_manifests.errors import UserError
from ovd_manifests.records import ImageRecord, ObjectRecord
from ovd_manifests.settings import bundled_names
from ovd_manifests.store import Store
from ovd_trainer import Detector
from ovd_trainer.checkpoint import Checkpoint
from ovd_trainer.data.labels import Labels
from ovd_trainer.evaluation.objectness import Tally, summarise
from ovd_trainer.models.base import Proposals
from ovd_trainer.recipe import DetrSettings, load_recipe
from ovd_trainer.training.loop import train
from ovd_trainer.training.state import open_state
from ovd_trainer.training.step import accumulate, exchange
from tests.trainer.open_samples import CLIP, KINDS, OFF, masked_records, open_recipe, write_corpus
from tests.trainer.samples import CPU, ENCODER, NAMES, open_loader, random_records, write_shards
from tests.trainer.test_training import ON_CPU, curve


def first_step(recipe, shards, others, out):
    """The state with the gradients of its box batch, and that batch's losses."""
    state, loader = open_state(recipe, shards, Store(out), None, CPU, others), open_loader(shards, recipe)
    losses = accumulate(state, state.model, exchange(lambda: next(loader), bool, CPU), CPU)
    return state, {name: loss.item() for name, loss in losses.items()}


@pytest.fixture(scope="module")
def runs(inputs, tmp_path_factory):
    (shards, others), folder = inputs, tmp_path_factory.mktemp("runs")
    for kind in KINDS:
        assert train(open_recipe(kind, "steps=3"), shards, Store(folder / kind), CPU, shards, others=others)
    return folder


def assert_same_run(out, expected):
    """The optimiser's momentum holds every step's gradient."""
    one, other = Checkpoint(out), Checkpoint(expected)
    for group in ("model", "optimizer", "history"):
        torch.testing.assert_close(one.tensors(group), other.tensors(group), rtol=1e-3, atol=1e-4)
    assert one.header.caption_position == other.header.caption_position


@pytest.mark.parametrize("kind", KINDS)
def test_a_resumed_run_is_an_undisturbed_one(inputs, runs, tmp_path, kind):
    for steps in (1, 3):
        train(open_recipe(kind, f"steps={steps}"), inputs[0], Store(tmp_path), CPU, others=inputs[1])
    assert_same_run(tmp_path, runs / kind)
    if kind != "deformable_detr":
        assert all(
            sum(curve(runs / kind, f"loss/{name}").values()) > 0 for name in ("word", "caption", "nce")
        )


def test_muon_takes_torchs_steps_and_resumes(inputs, tmp_path):
    muon = "optimizer={kind: muon, weight_decay: 0.05}"
    state, _ = first_step(open_recipe("frozen_clip", muon), *inputs, tmp_path)
    weight = state.model.box_head[0][0].weight
    before = weight.detach().flatten(1).clone()
    theirs = before.clone()
    reference = torch.optim.Muon([theirs], lr=0.6, momentum=0.9, weight_decay=0.05)
    for _ in range(3):
        weight.grad = torch.randn_like(weight)
        theirs.grad = weight.grad.flatten(1)
        reference.step()
        state.optimizer.step(0.1)
    assert (weight.flatten(1) - theirs).norm() < 0.05 * (theirs - before).norm() and weight.grad is None
    for name, steps in (("whole", 3), ("resumed", 1), ("resumed", 3)):
        recipe = open_recipe("frozen_clip", muon, f"steps={steps}")
        train(recipe, inputs[0], Store(tmp_path / name), CPU, others=inputs[1])
    assert_same_run(tmp_path / "resumed", tmp_path / "whole")


def test_two_ranks_give_the_run_of_one(inputs, runs, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        meeting = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(probe.getsockname()[1]), "WORLD_SIZE": "2"}
    meeting["OVD_CACHE"] = os.environ["OVD_CACHE"]  # which knows where the text encoder is
    command = [sys.executable, "-m", "tests.trainer.open_samples", Path(inputs[0].url).parent, tmp_path]
    ranks = [
        subprocess.Popen(command, env=ON_CPU | meeting | {"RANK": rank}, cwd=Path(__file__).parents[2])
        for rank in "01"
    ]
    try:
        assert [rank.wait(300) for rank in ranks] == [0, 0]
    finally:
        for rank in ranks:
            rank.kill()
    for kind in KINDS:
        assert_same_run(tmp_path / kind, runs / kind)
        for name in ("loss/total", "optimizer/norm"):
            assert curve(tmp_path / kind, name) == pytest.approx(curve(runs / kind, name), rel=1e-3)
    assert json.loads((tmp_path / "centernet2/metrics.json").read_text())["segm_images"] == 6


@pytest.mark.parametrize(
    ("kind", "overrides"),
    [
        *((kind, ()) for kind in KINDS),
        ("faster_rcnn", (CLIP,)),
        ("frozen_clip", ("run.precision=bfloat16",)),
        ("centernet2", ("run.precision=bfloat16",)),
    ],
)
def test_gradients_reach_every_parameter_that_trains(inputs, tmp_path, kind, overrides):
    large = "augment={short_sides: [160], max_side: 240}"  # enough for several cells on the coarsest level
    state, _ = first_step(open_recipe(kind, large, *overrides), *inputs, tmp_path)
    gradients = {name: each.grad for name, each in state.model.named_parameters() if each.requires_grad}
    assert any("goat" in name and each.any() for name, each in gradients.items())
    assert all(each.isfinite().all() for each in gradients.values())
    if kind != "deformable_detr":  # whose layers that start at zero block the first step's
        assert [name for name, each in gradients.items() if not each.any()] == []


@pytest.mark.parametrize("kind", KINDS[1:])
def test_images_without_boxes_or_masks_still_reach_every_parameter(inputs, tmp_path, kind):
    shards = write_shards(
        tmp_path / "shards", masked_records(1) + random_records(10)[4::5], encoder=inputs[0].text_encoder
    )
    recipe = open_recipe(kind, *OFF, "batch=1")
    state, loader = open_state(recipe, shards, Store(tmp_path), None, CPU), open_loader(shards, recipe)
    data = exchange(lambda: next(each for each in loader if each[0].batch.counts == [0]), bool, CPU)
    losses = accumulate(state, state.model, data, CPU)
    assert losses["giou" if kind == "frozen_clip" else "l1"] == 0 < losses["class"]
    assert all(each.grad.isfinite().all() for each in state.optimizer.parameters.values())


@pytest.mark.parametrize("kind", KINDS)
def test_goat_and_occ_fade_into_the_baseline(inputs, tmp_path, kind):
    def losses(*overrides):
        return first_step(open_recipe(kind, *OFF, *overrides), *inputs, tmp_path)[1]

    baseline, with_occ = losses(), losses("occ.weight=1")
    assert losses("goat.weight=1e-12", "occ.weight=1e-12") == pytest.approx(baseline, rel=1e-5)
    assert {name for name in baseline if with_occ[name] != baseline[name]} == {"class", "total"}
    assert losses("goat.weight=50")["proposal_class"] != baseline["proposal_class"]


@pytest.mark.parametrize("kind", KINDS[1:])
def test_caption_images_at_weight_zero_change_nothing(inputs, tmp_path, kind):
    for name, overrides in {
        "off": OFF,
        "zero": (*OFF, "alignment={batch: 2, word_weight: 0, caption_weight: 0}"),
    }.items():
        train(open_recipe(kind, *overrides), inputs[0], Store(tmp_path / name), CPU, others=inputs[1])
    assert curve(tmp_path / "zero") == pytest.approx(curve(tmp_path / "off"), rel=1e-5)


def test_the_classifier_is_federated_and_occs_is_the_corpus_mixture(inputs, tmp_path):
    (shards, others), labels = inputs, "labels={captions: 0, prompts: 1}"
    recipe = open_recipe("faster_rcnn", labels, "negatives={shared_images: 1, total_classes: 3}")
    state, ((_, batch, _), _) = (
        open_state(recipe, shards, Store(tmp_path), None, CPU, others),
        next(open_loader(shards, recipe)),
    )
    (vocabulary,) = state.negatives.vocabularies(0, batch.labels, {0: batch})
    state.additions.add_open_texts(vocabulary)
    rows, means = vocabulary.classes.tolist(), shards.prompts().astype(np.float32).mean(axis=1)
    assert len(set(rows)) == len(rows) == 3 and set(Labels.join(batch.labels).classes) <= set(rows)
    encoder = load_encoder(shards.text_encoder.name, precision="float32")
    mixed = open_classifier(others.corpus, encoder, NAMES, means, 10, 0, 1)
    assert mixed.classes_with_neighbours
    np.testing.assert_allclose(vocabulary.open_embeddings, mixed.embeddings[rows], atol=2e-3)
    np.testing.assert_allclose(state.model.proposer.goat.mean_text, others.corpus.centroids(3).mean(axis=0))


def test_missing_or_foreign_inputs_are_refused_before_the_first_step(inputs, runs, tmp_path):
    shards, others = inputs
    foreign = others._replace(corpus=write_corpus(tmp_path / "foreign", ENCODER))
    boxes_only = write_shards(tmp_path / "boxes", random_records(2), encoder=shards.text_encoder)
    for overrides, source, given, message in [
        ((), shards, others._replace(corpus=None), "goat.weight and occ.weight and nce.weight.* --corpus"),
        ((), shards, others._replace(caption_shards=None), "alignment.batch, so it needs --caption-shards"),
        ((), shards, others._replace(caption_shards=shards), "has no captions of whole images"),
        ((), shards, foreign, "--corpus was embedded with RN50"),
        ((), boxes_only, others, "has no masks.*model.masks=false"),
        (("goat.clusters=5",), shards, others, "has no clustering into 5"),
        (("require_init=true",), shards, others, "give its run with --init"),
        ((), others.caption_shards, others, "has no boxes to train on"),
        (("model.backbone.name=resnetv2_18",), shards, others, "not a classic ResNet"),
        (("alignment.batch=0",), shards, others, "needs `alignment.batch`"),
        (("backbone_weights=none.pth",), shards, others, "none.pth is not a file"),
    ]:
        with pytest.raises(UserError, match=message):
            train(open_recipe("centernet2", *overrides), source, Store(tmp_path / "out"), CPU, others=given)
    with pytest.raises(UserError, match="frozen_clip needs the text encoder's own image tower, frozen"):
        first_step(open_recipe("frozen_clip", "model.backbone.frozen_stages=3"), *inputs, tmp_path / "out")
    assert not (tmp_path / "out").exists()
    changed = others._replace(corpus=write_corpus(tmp_path / "changed", shards.text_encoder, "abc"))
    with pytest.raises(UserError, match="--corpus: it does not hold"):
        train(open_recipe("centernet2", "steps=3"), shards, Store(runs / "centernet2"), CPU, others=changed)


def test_fine_tuning_may_add_goat_but_not_drop_it(inputs, runs, tmp_path):
    (shards, others), base = inputs, str(tmp_path / "base")
    train(open_recipe("faster_rcnn", *OFF, "steps=1"), shards, Store(base), CPU)
    state = open_state(open_recipe("faster_rcnn"), shards, Store(tmp_path), base, CPU, others)
    assert state.model.proposer.goat.mean_text.any()
    assert state.model.predictor.text.weight.equal(Checkpoint(base).tensors("model")["predictor.text.weight"])
    with pytest.raises(UserError, match=r"does not fit .* like proposer\.goat"):
        open_state(open_recipe("faster_rcnn", *OFF), shards, Store(tmp_path), str(runs / "faster_rcnn"), CPU)


def test_the_frozen_clip_recipe_from_the_command_line(command, inputs, small_clip):
    small = ["text_encoder=null", "steps=1", "model.backbone.pretrained=false", "augment.short_sides=[64]"]
    small += [
        "test.short_side=64",
        "goat={weight: 1, clusters: 3}",
        "alignment={batch: 1, augment: {max_side: 64}}",
    ]
    shards, (captions, corpus) = inputs
    options = [
        "--shards",
        shards.url,
        "--caption-shards",
        captions.url,
        "--corpus",
        corpus.store.url,
        "--out",
        "run",
    ]
    assert (
        command("train", "frozen_clip", *options, *(part for each in small for part in ("--set", each))) == 0
    )
    assert int(Checkpoint("run").tensors("model")["zero_shot.is_trained"].sum()) == sum(
        bool(each.object_count) for each in shards.classes
    )
    detector = Detector("run", ["model.score_threshold=0"])
    found = detector.detect(Image.new("RGB", (9, 300), "red"), "anything", threshold=0)
    assert found and all(0 <= x <= x + width <= 9.01 for *_, (x, _, width, _) in found)
    assert Detector("run", ["model.score_threshold=0.99"]).detect(Image.new("RGB", (9, 9)), NAMES, 0) == []


@pytest.mark.parametrize("kind", KINDS)
def test_objectness_accounts_for_every_proposal_and_object(command, inputs, runs, tmp_path, kind):
    assert command("objectness", runs / kind, "--shards", inputs[0].url, "--out", tmp_path) == 0
    figures = json.loads((tmp_path / "objectness.json").read_text())
    grouped = sum(figures[name]["proposals"] for name in ("base", "novel", "background"))
    assert 6 <= grouped + figures["proposals_in_no_group"] <= 60
    assert figures["base"]["objects"] + figures["novel"]["objects"] == sum(
        each.object_count for each in inputs[0].classes
    )
    with Image.open(tmp_path / "objectness.png") as plot:
        assert len(plot.getcolors(1 << 16)) > 3


def test_objectness_groups_of_a_worked_case():
    places = [
        (0, (0, 0, 10, 10), False),
        (1, (20, 0, 10, 10), False),
        (1, (40, 0, 10, 10), False),
        (0, (60, 0, 10, 10), True),
    ]
    record = ImageRecord(
        "", "", 99, 99, [ObjectRecord("", [""], [row], box, crowd=crowd) for row, box, crowd in places]
    )
    boxes = torch.tensor([[0.0, 0, 10, 9], [20, 0, 30, 6], [40, 0, 50, 4], [60, 0, 70, 10], [0, 50, 9, 59]])
    tally, classes = Tally(), [ClassRecord("", "", "", novel=novel) for novel in (False, True)]
    tally.add(Proposals(boxes, torch.tensor([0.875, 0.75, 0.5, 0.25, 0.125])), record, classes)
    figures = summarise([tally, tally])
    assert [figures[name]["mean_objectness"] for name in ("base", "novel", "background")] == [
        0.875,
        0.75,
        0.125,
    ]
    assert (figures["base"]["recall"], figures["novel"]["recall"], figures["proposals_in_no_group"]) == (
        1,
        0.5,
        4,
    )


@pytest.mark.parametrize("name", [name for name in bundled_names("recipes") if name.startswith("ov_")])
def test_the_open_corpus_recipes_have_the_papers_weights(name):
    recipe, parts = load_recipe(name), set(name.split("_"))
    occ, nce = (0.1, 0.2) if "coco" in parts else (0.2, 0.3)
    assert not isinstance(recipe.model, DetrSettings) and recipe.has_masks == ("lvis" in parts)
    assert recipe.goat.weight == bool(parts & {"goat", "full"})
    assert recipe.occ.weight == occ * bool(parts & {"occ", "full"})
    assert recipe.nce.weight == nce * bool(parts & {"nce", "full"})
    assert recipe.alignment.batch == 4 * recipe.batch * recipe.require_init and recipe.require_init != (
        "base" in parts
    )
