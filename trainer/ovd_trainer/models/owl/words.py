"""Which words of a phrase say what an object is like."""

import re
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable
from itertools import takewhile

from ovd_corpus.names import folded
from ovd_manifests.records import ObjectRecord

LEAST_EXAMPLES = 5  # objects that a word must be true of, and false of, to be learnt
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


def learnable_words(objects: Iterable[ObjectRecord]) -> tuple[list[str], list[str]]:
    """The words that have enough examples, and those of them that were judged on many classes."""
    examples: Counter[tuple[str, bool]] = Counter()
    classes = defaultdict(set)
    for item in objects:
        for word, is_true in judged_words(item).items():
            examples[word, is_true] += 1
            classes[word].add(item.classes[0])
    words = sorted(
        word for word in classes if min(examples[word, True], examples[word, False]) >= LEAST_EXAMPLES
    )
    return words, [word for word in words if len(classes[word]) >= LEAST_CLASSES]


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
