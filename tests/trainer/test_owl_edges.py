"""`finetune` with odd names, odd images, and starts that have other settings."""

import pytest
import torch
from msgspec.structs import replace

from ovd_manifests.errors import UserError
from ovd_manifests.manifest import ModelRef
from ovd_manifests.records import ImageRecord, ObjectRecord
from ovd_manifests.store import Store
from ovd_trainer.models.base import mixed_precision
from ovd_trainer.models.owl.text import OwlText
from ovd_trainer.models.text import Lesson
from ovd_trainer.recipe import InferenceSettings
from ovd_trainer.training.loop import train
from ovd_trainer.training.state import open_state
from tests.tiny_models import write_tiny_owl
from tests.trainer.owl_samples import owl_recipe
from tests.trainer.samples import CPU, open_loader, write_shards

CLASSES = ["A", "B+", "B-", "C", "C++", "grade A", "Platelets", "dog", "m", "M"]


@pytest.mark.parametrize(
    ("query", "meant"),
    [
        ("a", "A"),
        ("b+", "B+"),
        ("b-", "B-"),
        ("b", "b"),
        ("c", "C"),
        ("c++", "C++"),
        ("Grade-A", "grade A"),
        ("grade", "grade"),
        ("a platelet", "Platelets"),
        ("The dogs.", "dog"),
        ("hot dog", "hot dog"),
        ("m", "m"),
        ("M", "M"),
    ],
)
def test_a_query_reaches_its_own_class_or_none(query, meant):
    lesson = Lesson({name: row for row, name in enumerate(CLASSES)}, CLASSES, [], "added")
    assert OwlText(ModelRef("owl", ""), InferenceSettings(), [lesson]).meaning(query) == (meant, False)


@pytest.mark.parametrize("change", ["pretrained=another/owl", "fit=pad", "width=64"])
def test_init_refuses_settings_that_its_heads_were_not_fitted_to(tiny_owl, red_and_green, tmp_path, change):
    first = tmp_path / "first"
    assert train(owl_recipe(tiny_owl, "steps=1"), red_and_green, Store(first), CPU)
    recipe = owl_recipe(tiny_owl, "steps=1", f"model.{change}")
    with pytest.raises(UserError, match=f"model.{change.partition('=')[0]}: was"):
        train(recipe, red_and_green, Store(tmp_path / "next"), CPU, init=str(first))


def test_a_published_start_must_be_the_recipes_model(tiny_owl, red_and_green, tmp_path):
    (tmp_path / "owlv2").mkdir()
    other = str(write_tiny_owl(tmp_path / "owlv2", "owlv2"))
    with pytest.raises(UserError, match=r"model\.pretrained: was"):
        train(owl_recipe(tiny_owl, "steps=1"), red_and_green, Store(tmp_path / "run"), CPU, init=other)
    assert train(owl_recipe(other, "steps=1"), red_and_green, Store(tmp_path / "run"), CPU, init=other)


def crowded(name, width, height):
    """With more objects than the tiny model has patches, and descriptions."""
    corners = [(x, y) for x in range(0, width - 4, 6) for y in range(0, height - 4, 6)]
    objects = [
        ObjectRecord(str(number), ["red"], [0], (x, y, 4, 4), descriptions=[f"{'old' if x else 'new'} red"])
        for number, (x, y) in enumerate(corners)
    ]
    return ImageRecord(name, f"{name}.png", width, height, objects)


@pytest.mark.parametrize("precision", ["float32", "bfloat16"])
@pytest.mark.parametrize("has_boxes", [True, False])
def test_every_trained_parameter_takes_part(tiny_owl, tmp_path, precision, has_boxes):
    """Several ranks need that of every micro-batch."""
    recipe = owl_recipe(tiny_owl, "steps=1", "batch=2", "model.tune=whole", f"run.precision={precision}")
    records = [crowded("wide", 96, 32), crowded("square", 96, 96)]
    state = open_state(recipe, write_shards(tmp_path / "all", records), Store(tmp_path / "run"), None, CPU)
    shown = records if has_boxes else [replace(each, objects=[]) for each in records]
    batch = next(open_loader(write_shards(tmp_path / "shown", shown), recipe))[0].batch
    batch.labels = [
        each._replace(embeddings=state.labeller.prompts[each.classes, 0]) for each in batch.labels
    ]
    (vocabulary,) = state.negatives.vocabularies(0, batch.labels, {0: batch})
    with mixed_precision(CPU.device, recipe.run):
        losses = state.model(batch, vocabulary)
    sum(losses.values()).backward()
    assert "words" in losses
    trained = {name: each.grad for name, each in state.model.named_parameters() if each.requires_grad}
    assert [name for name, grad in trained.items() if grad is None or not torch.isfinite(grad).all()] == []
