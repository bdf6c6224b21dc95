import json
from collections import Counter

import pytest
from hypothesis import given
from hypothesis import strategies as st

from ovd_corpus.caption_concepts import match_concepts
from ovd_corpus.names import concept_name
from ovd_corpus.tagging import count_concepts, noun_phrases

WORDS = ["a", "dog", "dogs", "'s", "-", "'", "stop", "sign", ",", "and"]


@pytest.mark.parametrize(
    ("caption", "phrases"),
    [
        ("Two men hold tennis rackets near a street sign.", ["man", "tennis racket", "street sign"]),
        ("A man rides a horse on the beach", ["man", "horse", "beach"]),
        ("A GIRAFFE STANDS IN A FIELD", ["giraffe", "field"]),
        ("three teddy bears and a hot dog", ["teddy bear", "hot dog"]),
        ("an orange cat next to an orange", ["cat", "orange"]),
        ("a sink in front of the woman\u2019s mirror", ["sink", "woman", "mirror"]),
        ("people walk past a brick building", ["people", "brick building"]),
        ("a man skiing with children and bears on leaves", ["man", "child", "bear", "leaf"]),
        ("men riding horses in a parking lot", ["man", "horse", "parking lot"]),
        ("12 ... !", []),
    ],
)
def test_nouns_and_compounds(caption, phrases):
    assert noun_phrases(caption) == phrases


def test_a_compound_also_counts_for_its_head_unless_it_is_a_thing_of_its_own():
    counts = count_concepts(["a pizza slice", "a slice", "a hot dog"])
    assert counts == {"pizza slice": 1, "slice": 2, "hot dog": 1}


@given(
    st.text(max_size=60)
    | st.lists(st.sampled_from(["a", "dog", "dogs", "'s", "-", "'", "stop", "sign", ",", "and"])).map(
        " ".join
    )
)
def test_any_text_gives_normalised_phrases(text):
    for phrase in noun_phrases(text):
        assert phrase == concept_name(phrase) and len(phrase.split()) <= 3


@given(st.text(max_size=30))
def test_normalising_twice_changes_nothing(text):
    assert concept_name(concept_name(text)) == concept_name(text)


def test_each_phrase_is_matched_to_its_longest_frequent_ending():
    images = [
        ["a pizza slice"],
        ["a pizza slice", "a cat"],
        ["a cake slice"],
        ["a unicorn"],
        [],
        ["two cats"],
    ]
    names, rows = match_concepts(images, frequency_above=1)
    assert names == ["cat", "pizza slice", "slice"]
    assert list(rows) == [[1], [0, 1], [2], [], [], [0]]


def test_mined_concepts_agree_with_the_published_coco_nouns(shared_data):
    annotations = json.loads((shared_data / "concepts/captions_val2017.json").read_text())["annotations"]
    lines = (shared_data / "concepts/coco_nouns_4764.txt").read_text().splitlines()
    published = Counter({name: int(count) for name, _, count in (line.rpartition(",") for line in lines)})
    counts = count_concepts(item["caption"] for item in annotations)
    threshold = 100 * len(annotations) / 591_753  # the training set's captions
    assert sum(counts[name] > threshold for name, _ in published.most_common(1000)) >= 900
    assert sum(name in published for name, _ in counts.most_common(1000)) >= 800
