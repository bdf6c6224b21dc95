import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.optimize import linear_sum_assignment
from torch.nn import functional as F
from torchvision import ops

from ovd_manifests.errors import UserError
from ovd_manifests.store import Store
from ovd_trainer.data.batches import Batch, Images, pad_images
from ovd_trainer.data.negatives import Vocabulary
from ovd_trainer.models import build_model
from ovd_trainer.models.deformable_detr.loss import Criterion
from ovd_trainer.models.parts import backbones
from ovd_trainer.models.parts.matching import match
from ovd_trainer.models.parts.set_loss import Scored
from ovd_trainer.recipe import DetrSettings
from ovd_trainer.training.state import open_state
from ovd_trainer.training.step import accumulate, advance, exchange, prepare
from tests.trainer.samples import CPU, WIDTH, open_loader, random_records, tiny_recipe, write_shards

DEVICES = [
    "cpu",
    pytest.param("cuda", marks=pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")),
]


@pytest.fixture(autouse=True)
def small_swin(monkeypatch):
    monkeypatch.setitem(backbones.SWINS, "swin-t", ("", 32, (2, 2, 1, 1)))


@given(
    st.lists(st.integers(0, 9), min_size=1, max_size=3),
    st.integers(1, 40),
    st.booleans(),
    st.integers(0, 999),
)
def test_matching_a_shortlist_is_as_cheap_as_matching_everything(counts, queries, ties, seed):
    torch.manual_seed(seed)
    costs = torch.rand(2, len(counts), max(1, *counts), queries) + 3 * torch.rand(queries)
    costs = costs.round() if ties else costs
    (found,) = match([costs], counts)
    for layer, image in np.ndindex(2, len(counts)):
        table, own = costs[layer, image, : counts[image]], (found.layer == layer) & (found.image == image)
        targets, chosen = found.target[own].tolist(), found.query[own].tolist()
        assert len(set(targets)) == len(set(chosen)) == len(chosen) == min(counts[image], queries)
        assert table[targets, chosen].sum().item() == pytest.approx(
            table[linear_sum_assignment(table)].sum().item(), abs=1e-4
        )


def naive_losses(logits, guessed, true, columns, counted):
    """One layer and one image, with torchvision's losses. `counted` is [objects + 1, columns]."""
    corners = [ops.box_convert(boxes, "cxcywh", "xyxy") for boxes in (guessed, true)]
    own = logits[:, columns]
    focal = ops.sigmoid_focal_loss(own, torch.ones_like(own)) - ops.sigmoid_focal_loss(
        own, torch.zeros_like(own)
    )
    l1, giou = torch.cdist(guessed, true, p=1), ops.generalized_box_iou(*corners)
    queries, objects = linear_sum_assignment(2 * focal + 5 * l1 - 2 * giou)
    wanted, weights = torch.zeros_like(logits), counted[-1].repeat(len(logits), 1)
    for query, number in zip(queries, objects, strict=True):
        weights[query] = counted[number]
        wanted[query, columns[number]] = weights[query, columns[number]] = True
    return torch.stack(
        [
            2 * (ops.sigmoid_focal_loss(logits, wanted) * weights).sum(),
            5 * l1[queries, objects].sum(),
            2 * (1 - giou[queries, objects]).sum(),
            2
            * (F.binary_cross_entropy_with_logits(logits, wanted, reduction="none") * weights).mean(0).sum(),
        ]
    )


@settings(max_examples=25)
@given(st.lists(st.integers(0, 7), min_size=1, max_size=3), st.integers(0, 999))
def test_the_loss_against_a_naive_one(counts, seed):
    torch.manual_seed(seed)
    images, most, sizes = len(counts), max(1, *counts), torch.randint(50, 200, (len(counts), 2))
    true = torch.rand(images, most, 4) * 0.5 + 0.05
    decoded = Scored(3 * torch.randn(2, images, 5, 6), torch.rand(2, images, 5, 4))
    proposals = Scored(torch.randn(1, images, 30, 1), torch.rand(1, images, 30, 4))
    targets, active = torch.randint(6, (images, most)), torch.rand(images, 6) < 0.8
    spared = (torch.rand(images, most, 6) < 0.3) | F.one_hot(targets, 6).bool()
    corners = ops.box_convert(true, "cxcywh", "xyxy") * sizes.repeat(1, 2)[:, None]
    inputs = (
        Batch(Images(None, sizes), corners, counts, [], [], [], 0),
        Vocabulary(None, None, active, targets, spared, 17, 8),
    )

    named, proposed = torch.zeros(4), torch.zeros(4)
    for image, count in enumerate(counts):
        boxes, counted = true[image, :count], torch.cat([active[image] & ~spared[image], active[image][None]])
        for logits, guessed in zip(*decoded, strict=True):
            named += naive_losses(logits[image], guessed[image], boxes, targets[image, :count], counted)
        everything = torch.ones(count + 1, 1, dtype=torch.bool)
        proposed += naive_losses(*(each[0, image] for each in proposals), boxes, [0] * count, everything)
    found = torch.stack(list(Criterion(DetrSettings())(decoded, proposals, *inputs).values()))
    torch.testing.assert_close(found, torch.cat([named[:3], proposed[:3]]) / 17, rtol=1e-4, atol=1e-5)
    printed = Criterion(DetrSettings(class_loss="cross_entropy"))(decoded, proposals, *inputs)["class"]
    torch.testing.assert_close(printed, named[3] / 8, rtol=1e-4, atol=1e-5)


def take_steps(recipe, shards, out, steps, ranks=CPU):
    """The state with the last step's gradients in place, and each step's losses."""
    state, losses = open_state(recipe, shards, Store(out), None, ranks), []
    module, loader = prepare(state.model, recipe.run, ranks), open_loader(shards, recipe, ranks)
    for _ in range(steps):
        state.optimizer.step(1e-3)
        data = exchange(lambda: next(loader), bool, ranks)
        losses.append({name: loss.item() for name, loss in accumulate(state, module, data, ranks).items()})
        advance(state, data)
    return state, losses


@pytest.mark.parametrize(
    ("backbone", "frozen", "prefixes"),
    [
        ("test_resnet", 0, ()),
        ("test_resnet", 1, ("conv1", "layer1")),
        ("swin-t", 0, ()),
        ("swin-t", 1, ("patch", "stages.0")),
    ],
)
def test_every_parameter_meant_to_train_gets_a_gradient(shards, tmp_path, backbone, frozen, prefixes):
    recipe = tiny_recipe(f"model.backbone={{name: {backbone}, frozen_stages: {frozen}}}")
    state, _ = take_steps(recipe, shards, tmp_path, 2)  # layers that start at zero block the first step's
    for name, parameter in state.model.named_parameters():
        moves = parameter.grad is not None and bool(parameter.grad.abs().max() > 0)
        assert moves != name.removeprefix("backbone.body.").startswith(prefixes), name


def test_images_without_boxes_train_as_background_unless_all_are(tmp_path):
    records = random_records(40)
    with pytest.raises(UserError, match="has no boxes to train on"):
        take_steps(tiny_recipe("batch=1"), write_shards(tmp_path / "none", records[4::5]), tmp_path, 3)
    shards = write_shards(tmp_path / "shards", records[:1] + records[4::5])
    state, losses = take_steps(tiny_recipe("batch=1"), shards, tmp_path, 3)
    background = next(each for each in losses if each["l1"] == 0)
    assert background["proposal_class"] > 0 and background["class"] > 0
    assert all(each.grad is not None and each.grad.isfinite().all() for each in state.model.parameters())


@pytest.mark.parametrize("device", DEVICES)
def test_bfloat16_leaves_boxes_and_losses_in_float32(shards, tmp_path, device):
    ranks, same = (
        CPU._replace(device=torch.device(device)),
        ["model.backbone.name=swin-t", "model.dropout=0", "batch=2"],
    )
    state, (rough,) = take_steps(tiny_recipe(*same, "run.precision=bfloat16"), shards, tmp_path, 1, ranks)
    _, (exact,) = take_steps(tiny_recipe(*same), shards, tmp_path, 1, ranks)
    assert rough != exact and rough["proposal_l1"] == pytest.approx(exact["proposal_l1"], rel=0.05)
    with torch.autocast(device, torch.bfloat16):
        _, _, boxes = state.model.predict(pad_images([np.zeros((70, 90, 3), np.uint8)]).to(ranks.device))
    assert boxes[-1].dtype == torch.float32 and not torch.equal(boxes[-1], boxes[-1].bfloat16().float())


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_compiled_steps_on_a_gpu_are_those_of_the_cpu(shards, tmp_path):
    same, gpu = (
        ["model.backbone={name: swin-t, drop_path: 0}", "model.dropout=0"],
        CPU._replace(device=torch.device("cuda")),
    )
    _, expected = take_steps(tiny_recipe(*same), shards, tmp_path, 3)
    _, found = take_steps(tiny_recipe(*same, "run.compile=true"), shards, tmp_path, 3, gpu)
    assert [sum(each.values()) for each in found] == pytest.approx(
        [sum(each.values()) for each in expected], rel=0.03
    )


def test_scores_are_the_sigmoid_of_a_scaled_and_shifted_cosine():
    model, images = build_model(tiny_recipe(), WIDTH).eval(), pad_images([np.zeros((40, 50, 3), np.uint8)])
    with torch.no_grad():
        texts, features = (
            F.normalize(torch.randn(3, WIDTH)),
            model.text_heads[-1](model.predict(images)[1][-1][0]),
        )
        (found,) = model.detect(images, texts, 1000)
    expected = torch.sigmoid(25 * (F.cosine_similarity(features[:, None], texts, dim=-1) - 0.3))
    for query in range(3):
        torch.testing.assert_close(
            found.scores[found.queries == query], expected[:, query].sort(descending=True).values
        )


@pytest.mark.parametrize("name", ["swin", "vit_base_patch16_224", "resnet18.nonsense"])
def test_an_unknown_backbone_is_named(name):
    with pytest.raises(UserError, match=f"model.backbone.name '{name}'"):
        build_model(tiny_recipe(f"model.backbone.name={name}"), WIDTH)
