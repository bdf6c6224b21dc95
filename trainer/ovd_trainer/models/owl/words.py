"""Which words of a phrase say what an object is like."""

import re
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable
from itertools import takewhile

from ovd_corpus.names import folded
from ovd_manifests.records import ObjectRecord
from ovd_trainer.models.text import Word

LEAST_EXAMPLES = 5  # objects that a word must have been judged on, to be learnt
LEAST_CLASSES = 10  # that a word must have been judged on, to be trusted on classes that had no boxes
SPELLINGS = {"grey": "gray", "wood": "wooden", "metallic": "metal", "golden": "gold", "stripes": "striped"}
ARTICLES = {"a", "an", "the"}
# What follows these is still about the object: "a lamp with a red shade".
LINKS = {"with", "made", "of", "in", "and", "that", "which", "is", "has", "having", "wearing"}
# What follows these is about something else, or is denied: "a dog on a red sofa".
TURNS = {
    "above", "against", "at", "behind", "below", "beside", "between", "by", "carrying", "holding", "inside",
    "near", "next", "no", "non", "not", "on", "outside", "over", "riding", "under", "without",
}  # fmt: skip


def split_words(text: str) -> list[str]:
    """Without case, punctuation or articles."""
    return [SPELLINGS.get(word, word) for word in re.findall(r"\w+", folded(text)) if word not in ARTICLES]


def judged_words(item: ObjectRecord) -> dict[str, bool]:
    """The words that are known to be true or false of an object.

    A negative says which word is false only if all its others are true.
    """
    neutral = {*split_words(" ".join(item.names)), *LINKS, *TURNS}
    true = {word for text in item.descriptions for word in split_words(text)} - neutral
    doubted = (set(split_words(text)) - neutral - true for text in item.negatives)
    false = {word for words in doubted if len(words) == 1 for word in words}
    return dict.fromkeys(true, True) | dict.fromkeys(false, False)


def learnable_words(objects: Iterable[ObjectRecord]) -> list[Word]:
    """The words that were judged often enough, and are not true of every described object."""
    judged: Counter[str] = Counter()
    true: Counter[str] = Counter()
    classes = defaultdict(set)
    described = 0
    for item in objects:
        verdicts = judged_words(item)
        described += any(verdicts.values())
        for word, is_true in verdicts.items():
            judged[word] += 1
            true[word] += is_true
            classes[word].add(item.classes[0])
    return [
        Word(word, (true[word] + 1) / (described + 1), len(classes[word]) >= LEAST_CLASSES)
        for word in sorted(judged)
        if judged[word] >= LEAST_EXAMPLES and true[word] < described
    ]


def describing_words(query: str, known: Collection[str]) -> set[str]:
    """The known words that a query says of its object. Its noun is not one: "orange", "wine glass"."""
    about_object = list(takewhile(lambda word: word not in TURNS, split_words(query)))
    # In "black and white cat" the link lies among the describing words, before the noun.
    ends = (
        place
        for place, word in enumerate(about_object)
        if place and word in LINKS and not (word == "and" and about_object[place - 1] in known)
    )
    noun = next(ends, len(about_object)) - 1
    return {word for place, word in enumerate(about_object) if word in known and place != noun}
