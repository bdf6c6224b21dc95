import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from transformers import TemperatureLogitsWarper, TopKLogitsWarper, TopPLogitsWarper

from ovd_corpus.names import name_key
from ovd_manifests.errors import UserError
from ovd_pipeline.captioning.interface import Crop
from ovd_pipeline.captioning.local import LocalWriter
from ovd_pipeline.captioning.phrases import (
    answer_opening,
    ends_sentence,
    is_finished,
    naming_pattern,
)
from ovd_pipeline.captioning.sampler import draw_tokens, top_k
from ovd_pipeline.captioning.settings import CaptionSettings
from tests.tiny_models import WORDS, tiny_tokenizer

TOKENIZER = tiny_tokenizer(
    ["<end>", "<pad>"],
    WORDS + " A Two On It St Paul a is cup cups cupboard of in at that with the picture background letter",
)


class Scripted:
    """A captioner that says one of a few continuations, each as likely as the next."""

    tokenizer, end_tokens, max_crops = TOKENIZER, (0,), None

    def __init__(self, *texts):
        self.scripts, self.rounds, self.rows = [[*TOKENIZER(text).input_ids, 0] for text in texts], 0, []

    def start(self, requests, rows, steps):
        self.crops = len(requests)
        return self

    def restart(self):
        self.rounds, self.said = self.rounds + 1, [[]] * self.crops
        return self.logits()

    def step(self, parents, tokens):
        self.said = [[*self.said[parent], token] for parent, token in zip(parents, tokens, strict=True)]
        self.rows.append(len(parents))
        return self.logits()

    def logits(self):
        counts = torch.full((len(self.said), len(TOKENIZER)), 1e-20)
        for row, said in enumerate(self.said):
            for script in self.scripts:
                if script[: len(said)] == said:
                    counts[row, script[len(said)]] += 1
        return counts.log()


def captions_of(captioner, settings, crops):
    return [texts.captions for texts in LocalWriter(captioner, settings).write(crops)]


def caption(captioner, **settings):
    settings = CaptionSettings(**{"temperature": 1, "top_p": 1, "max_tokens": 30} | settings)
    return captions_of(captioner, settings, [Crop("1/1", "cup", None)])[0]


def test_only_finished_distinct_phrases_are_kept():
    good = [" on a table. It is red.", " near St. Paul.", " of water"]
    repeats = [" On a table!", " on a, table."]
    bad = [".", "", "cake on a table.", " with a", " on the.", " that is\nred.", " (old.", " red" * 40 + "."]
    captioner = Scripted(*good, *repeats, *bad, " at the top of the picture.", ' with "OK" on it.')
    captions = caption(captioner)
    assert sorted(map(name_key, captions)) == ["cupnearstpaul", "cupofwater", "cuponatable"]
    assert captioner.rounds == 8 and max(captioner.rows) <= len(captioner.scripts)


def test_sampling_stops_when_a_crop_has_its_captions():
    captioner = Scripted(" red.", " blue.", " soft" * 25 + ".")
    assert sorted(caption(captioner, captions_per_object=2, seed=1)) == ["cup blue.", "cup red."]
    assert len(captioner.rows) < 25 * captioner.rounds


def test_logits_that_have_overflowed_are_refused():
    captioner = Scripted(" on a table.")
    captioner.logits = lambda: torch.full((1, len(TOKENIZER)), torch.inf)
    with pytest.raises(UserError, match="precision=float32"):
        caption(captioner)


def test_free_syntax():
    texts = [" Two cups on a table.", " A cupboard.", " A cup.", " A red cup."]
    assert sorted(caption(Scripted(*texts), prefix="contains")) == ["A red cup.", "Two cups on a table."]
    assert len(caption(Scripted(*texts), prefix="none")) == 3


def test_weeding_is_a_setting():
    assert caption(Scripted(" in the background."), weed=False) == ["cup in the background."]


def test_numbers_are_weeded_unless_they_are_in_the_name():
    assert caption(Scripted(" near 12 red.", " on grass.")) == ["cup on grass."]
    captioner = Scripted(" A 7up on grass.", " A 7up near 12 red.")
    found = captions_of(captioner, CaptionSettings(prefix="contains"), [Crop("1", "7up", None)])
    assert found == [["A 7up on grass."]]


def test_a_weed_is_spared_only_for_the_class_that_it_names():
    captioner = Scripted(" A letter on a table.", " A cup near a letter.", " A cup on grass.")
    crops = [Crop("1", "letter", None), Crop("2", "cup", None)]
    letter, cup = captions_of(captioner, CaptionSettings(prefix="contains"), crops)
    assert sorted(letter) == ["A cup near a letter.", "A letter on a table."]
    assert cup == ["A cup on grass."]


def test_each_crop_is_steered_its_own_way_but_never_to_the_implausible():
    def towards(word):
        return 20 * torch.eye(len(TOKENIZER))[TOKENIZER(word).input_ids[0]]

    captioner, words = (
        Scripted(" on grass.", " on water.", " near grass.", " near water."),
        (" water", " grass", " wall"),
    )
    crops = [Crop(word, "cup", None, towards(word)) for word in words]
    found = captions_of(captioner, CaptionSettings(captions_per_object=4), crops)
    endings = [{text.split()[-1] for text in captions} for captions in found]
    assert endings == [{"water."}, {"grass."}, {"water.", "grass."}]


def test_tokens_follow_transformers_distribution():
    logits = 2 * torch.randn(1, 12_800, generator=torch.Generator().manual_seed(0))
    expected = logits
    for warper in (TemperatureLogitsWarper(0.8), TopKLogitsWarper(50), TopPLogitsWarper(0.95)):
        expected = warper(None, expected)
    draws = (np.arange(20_000) + 0.5) / 20_000
    tokens = draw_tokens(*top_k(logits, 50), np.zeros(len(draws), int), draws, CaptionSettings())
    np.testing.assert_allclose(
        np.bincount(tokens, minlength=12_800) / len(draws), expected.softmax(1)[0], atol=1e-4
    )


@given(st.integers(0, 99), st.integers(1, 60), st.sampled_from([33, 8192, 8200]))
def test_top_k_is_exact(seed, k, size):
    logits = torch.randn(3, size, generator=torch.Generator().manual_seed(seed))
    assert all(map(torch.equal, top_k(logits, k), logits.topk(min(k, size))))


@pytest.mark.parametrize(
    ("name", "article"),
    [("cup", "A"), ("apple", "An"), ("uniform", "A"), ("skis", "The"), ("bus", "A"), ("men", "The")],
)
def test_articles(name, article):
    assert answer_opening(name) == f" {article} {name}"


def test_sentence_ends():
    assert ends_sentence(" on a table.") and ends_sentence(' that says "stop."')
    assert not any(map(ends_sentence, [" of 3.", " by the U.", ' that says "stop.']))
    assert is_finished(" with a lid on.") and not is_finished(" with a lid on")


@given(st.text(min_size=1, max_size=12).filter(lambda name: name[0].isalnum() and " (" not in name))
def test_any_name_is_text_in_a_pattern(name):
    assert naming_pattern(name).search(f"here: {name}, alone") or not name.isalnum()
