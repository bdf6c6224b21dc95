"""Which words are learnt from descriptions, and which of a query's words are about its object."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from ovd_manifests.records import ObjectRecord
from ovd_trainer.models.owl.words import describing_words, judged_words, learnable_words, split_words

KNOWN = {"red", "black", "white", "gray", "orange", "wooden", "glass"}


def described(name, true, false, row=0):
    return ObjectRecord("1", [name], [row], (0, 0, 9, 9), descriptions=true, negatives=false)


@pytest.mark.parametrize(
    ("query", "words"),
    [
        ("red bus", {"red"}),
        ("A Grey cat.", {"gray"}),
        ("black and white cat", {"black", "white"}),
        ("a chair made of wood", {"wooden"}),
        ("a white lamp with a red shade", {"white", "red"}),
        ("man wearing black", {"black"}),
        ("orange", set()),
        ("wine glass", set()),
        ("glass bowl", {"glass"}),
        ("a dog on a red sofa", set()),
        ("a bus that is not red", set()),
        ("", set()),
    ],
)
def test_only_words_about_the_object_describe_it(query, words):
    assert describing_words(query, KNOWN) == words


@settings(derandomize=True, max_examples=60)
@given(st.lists(st.one_of(st.sampled_from(sorted(KNOWN | {"and", "on", "with"})), st.text(max_size=6))))
def test_any_text_gives_only_known_words_of_its_own(parts):
    query = " ".join(parts)
    assert describing_words(query, KNOWN) <= KNOWN & set(split_words(query))


def test_a_negative_counts_only_if_it_says_which_word_is_false():
    item = described("bus", ["red bus"], ["blue bus", "red wooden bus", "green plastic bus"])
    assert judged_words(item) == {"red": True, "blue": False, "wooden": False}


def test_a_word_needs_examples_and_many_classes_to_be_general():
    red = [described("bus", ["red bus", "big bus"], ["blue bus"], row) for row in range(10)]
    blue = [described("bus", ["blue bus", "open bus", "big bus"], ["red bus"])] * 5
    rare = [described("bus", ["pink bus", "big bus"], [])] * 4
    words = {word.text: word for word in learnable_words(red + blue + rare)}
    assert {text: word.is_general for text, word in words.items()} == {
        "blue": True,
        "open": False,
        "red": True,
    }
    assert words["red"].share == pytest.approx(10 / 19, abs=0.05)
