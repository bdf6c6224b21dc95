"""Training on descriptions and negatives. Every object is a "block", of one of four colours."""

import random

import numpy as np
import pytest
import torch
from msgspec.structs import replace
from torchvision.ops import box_convert, box_iou

from ovd_manifests.store import Store
from ovd_trainer import Detector
from ovd_trainer.checkpoint import Checkpoint
from ovd_trainer.data.batches import collate
from ovd_trainer.data.labels import Labeller
from ovd_trainer.data.negatives import Negatives
from ovd_trainer.data.streams import Layout, Streams
from ovd_trainer.training.loop import train
from tests.trainer.owl_samples import owl_recipe
from tests.trainer.samples import CPU, NAMES, embed, paint, random_records, tiny_recipe, write_shards

PHRASES = [f"{colour} block" for colour in NAMES]


def as_block(item):
    true = f"{item.names[0]} block"
    false = [phrase for phrase in PHRASES if phrase != true]
    return replace(item, names=["block"], classes=[0], descriptions=[true], negatives=false)


@pytest.fixture(scope="module")
def blocks(tmp_path_factory):
    coloured = {record.id: record for record in random_records(40, 0)}
    records = [replace(each, objects=list(map(as_block, each.objects))) for each in coloured.values()]
    folder = tmp_path_factory.mktemp("blocks")
    return write_shards(folder, records, picture=lambda record: paint(coloured[record.id]), names=["block"])


@pytest.fixture(scope="module")
def detector(tmp_path_factory, tiny_owl, blocks):
    out = tmp_path_factory.mktemp("described")
    assert train(owl_recipe(tiny_owl, "steps=160"), blocks, Store(out), CPU)
    return Detector(out)


def test_finetune_learns_which_description_fits(detector):
    right = []
    for record in random_records(15, 0, seed=3):
        found = detector.detect(paint(record), PHRASES, threshold=0.01)
        for item in record.objects:
            true = box_convert(torch.tensor([item.bbox]), "xywh", "xyxy")
            on_it = (each.query for each in found if box_iou(torch.tensor([each.xyxy]), true) > 0.5)
            right.append(next(on_it, None) == f"{item.names[0]} block")
    assert np.mean(right) > 0.8


def test_descriptions_leave_the_names_scores_alone(detector, tiny_owl, blocks, tmp_path):
    """Words are learnt by a head of their own, which no query for a bare name reaches."""
    picture = paint(random_records(1, 0, seed=3)[0])
    before = detector.detect(picture, ["block", "zebra"], threshold=0)
    changed = Detector(detector.saved.url)
    torch.nn.init.normal_(changed.model.experts[0].describer.feature.weight)
    assert list(changed.detect(picture, ["block", "zebra"], threshold=0)) == list(before)
    assert train(owl_recipe(tiny_owl, "steps=1", "model.describe=false"), blocks, Store(tmp_path), CPU)
    assert not Checkpoint(tmp_path).header.lessons[0].words


def test_other_detectors_get_an_objects_negatives_against_it(blocks):
    recipe = tiny_recipe("labels={captions: 0, prompts: 1, descriptions: 20}", "augment.crop=0")
    labeller = Labeller(blocks, recipe.labels, 0)
    sample = next(each for each in blocks.read(0, blocks.images) if len(each.record.objects) == 1)
    (item,) = sample.record.objects
    assert item.descriptions[0] in {labeller.draw(sample, [0], random.Random(n)).texts[0] for n in range(5)}
    batch = collate([Streams(blocks, recipe, labeller, Layout(1, 1))._visit(sample, 0, 0)])
    negatives = Negatives(recipe.negatives, labeller, blocks.classes, 0)
    (vocabulary,) = negatives.vocabularies(0, batch.labels, {0: batch})
    against = (vocabulary.active[0] & ~vocabulary.spared[0, 0]).nonzero()[:, 0].tolist()
    assert {vocabulary.texts[column] for column in against} == set(item.negatives)
    for column in against:
        assert np.allclose(vocabulary.embeddings[column], embed(vocabulary.texts[column]), atol=1e-3)
