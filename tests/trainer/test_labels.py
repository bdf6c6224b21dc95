import random
from collections import Counter

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from ovd_manifests.classes import ClassRecord
from ovd_manifests.errors import UserError
from ovd_manifests.records import ObjectRecord
from ovd_trainer.data.batches import Batch
from ovd_trainer.data.labels import Labeller, Labels, Prompt
from ovd_trainer.data.negatives import Negatives
from ovd_trainer.recipe import LabelSettings, NegativeSettings
from tests.trainer.samples import WIDTH, embed, random_records, write_shards


def thing(captions, name="1", classes=(0,)):
    return ObjectRecord(name, ["red"], list(classes), (0, 0, 1, 1), captions=list(map(str, range(captions))))


@pytest.mark.parametrize(
    ("settings", "stored", "captions", "prompts"),
    [
        ({}, 16, 16, 4),
        ({}, 13, 13, 7),
        ({}, 0, 0, 20),
        ({"captions": 8, "prompts": 2}, 16, 8, 2),
        ({"prompts": 0}, 13, 13, 0),
        ({"prompts": 0}, 0, 0, 16),
        ({"mean_prompt": True}, 16, 0, 1),
    ],
)
def test_label_sets(shards, settings, stored, captions, prompts):
    labeller = Labeller(shards, LabelSettings(**settings), 0)
    chosen = labeller.label_set("image", thing(stored))
    assert chosen == labeller.label_set("image", thing(stored))
    assert len({each for each in chosen if each in range(stored)}) == captions
    found = [each for each in chosen if isinstance(each, Prompt)]
    assert (len(found), len(set(found))) == (prompts, min(prompts, 7))


def test_fewer_captions_are_a_fair_sample_unless_they_are_ranked(shards):
    labeller = Labeller(shards, LabelSettings(captions=4, prompts=0), 0)
    sets = [labeller.label_set("image", thing(16, str(number))) for number in range(400)]
    assert np.bincount(np.ravel(sets)) == pytest.approx(np.full(16, 100), abs=30)
    labeller.best_first = True
    assert labeller.label_set("image", thing(16)) == [0, 1, 2, 3]


def test_a_single_label_is_a_caption_four_times_in_five(shards):
    labeller = Labeller(shards, LabelSettings(keep=1), 0)
    sets = [labeller.label_set("image", thing(16, str(number))) for number in range(1000)]
    assert np.mean([isinstance(only, int) for (only,) in sets]) == pytest.approx(0.8, abs=0.04)


def test_every_name_of_an_object_can_be_its_label(shards):
    chosen = Labeller(shards, LabelSettings(), 0).label_set("image", thing(0, classes=(1, 3)))
    assert {each.class_row for each in chosen} == {1, 3}


def test_visits_draw_evenly_from_the_objects_own_labels(shards):
    sample = next(each for each in shards.read(0, 11) if len(each.record.objects) == 2)
    labeller, item = Labeller(shards, LabelSettings(captions=3, prompts=2), 0), sample.record.objects[1]
    texts = {embed(t).tobytes(): t for t in item.captions + [f"{n} {item.names[0]}" for n in range(7)]}
    draws = [labeller.draw(sample, [1], random.Random(seed)) for seed in range(500)]
    counts = Counter(texts[labels.embeddings[0].tobytes()] for labels in draws)
    assert len(counts) == len({labels.keys[0] for labels in draws}) == 5
    assert set(item.captions) < set(counts) and min(counts.values()) > 70


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"mean_prompt": True}, "--set mean_prompt=true"),
        ({"require_captions": True}, "labels.captions=0"),
        ({"made_with": {"margin": 0}}, "--set margin=0"),
    ],
)
def test_shards_that_lack_the_recipes_labels_are_refused(tmp_path, settings, message):
    with pytest.raises(UserError, match=message):
        Labeller(write_shards(tmp_path, random_records(1, 0), mean=False), LabelSettings(**settings), 0)


def labels_of(keys):
    """A text's class is its key modulo 4, and its embedding repeats the key."""
    keys = np.array(keys, np.int64)
    return Labels.unspelt(keys, keys % 4, np.repeat(keys[:, None], WIDTH, axis=1).astype(np.float16))


def batch_of(labels):
    counts = [len(each.keys) for each in labels]
    classes = [each.classes[:, None].tolist() for each in labels]
    return Batch(None, torch.zeros(len(labels), max(1, *counts), 4), counts, labels, classes, [], 0)


def negatives_for(shards, image_counts=(1, 1, 1, 1), **settings):
    classes = [ClassRecord("", "", "", count, count) for count in image_counts]
    return Negatives(
        NegativeSettings(**settings), Labeller(shards, LabelSettings(mean_prompt=True), 0), classes, 0
    )


@given(
    st.lists(st.lists(st.integers(1, 30), max_size=4), min_size=12, max_size=12),
    st.sampled_from([1, 2, 3, 4, 6, 12]),
    st.sampled_from([1, 4, 5, 64]),
)
def test_an_images_texts_depend_on_its_group_and_not_its_micro_batch(shards, keys, micro_batch, shared):
    negatives, targets = negatives_for(shards, shared_images=shared), list(map(labels_of, keys))
    negatives.bank = labels_of([2, 41])
    batches = {first: batch_of(targets[first : first + micro_batch]) for first in range(0, 12, micro_batch)}
    vocabularies = negatives.vocabularies(0, targets, batches)
    for image in range(12):
        vocabulary, row = vocabularies[image // micro_batch], image % micro_batch
        texts, first = vocabulary.embeddings[:, 0].long(), image - image % shared
        assert texts[vocabulary.active[row]].tolist() == sorted({2, 41}.union(*keys[first : first + shared]))
        assert vocabulary.step_objects == sum(map(len, keys))
        for number, key in enumerate(keys[image]):
            assert texts[vocabulary.targets[row, number]] == key
            assert torch.equal(vocabulary.spared[row, number], texts % 4 == key % 4)


def test_labels_of_the_same_class_can_be_negatives(shards):
    targets = [labels_of([1, 5])]
    (vocabulary,) = negatives_for(shards, ignore_same_class=False).vocabularies(
        0, targets, {0: batch_of(targets)}
    )
    assert vocabulary.spared.tolist() == [[[True, False], [False, True]]]


def test_the_bank_replaces_its_ten_oldest_with_texts_it_lacks(shards):
    negatives = negatives_for(shards)
    negatives.turn_bank(0, [labels_of(range(300))] * 2)
    for step in range(1, 30):
        before = negatives.bank.keys.tolist()
        negatives.turn_bank(step, [labels_of(range(300))] * 2)
        after = negatives.bank.keys.tolist()
        assert len(set(after)) == 200 and after[:190] == before[10:] and not set(after[190:]) & set(before)
    assert negatives.bank.embeddings[:, 0].tolist() == after


def test_classes_are_sampled_by_root_frequency_and_never_without_objects(shards):
    negatives = negatives_for(shards, (100, 25, 0, 400), sampled_classes=1, bank_size=0)
    targets, counts = [labels_of([3])], Counter()
    for step in range(900):
        counts.update(negatives.vocabularies(step, targets, {0: batch_of(targets)})[0].classes.tolist())
        negatives.turn_bank(step, targets)
    assert (counts[2], counts[3], counts[0] + counts[1]) == (0, 900, 900)
    assert counts[0] == pytest.approx(600, abs=40)
