"""A caption set's own vocabulary, and the concepts of it that each image's captions mention."""

import sys
from collections import Counter
from collections.abc import Iterable, Iterator

from ovd_corpus.tagging import count_endings, endings, noun_phrases

FREQUENCY_ABOVE = 100
CAPTIONS_PER_MENTION = 5000  # so that a set of COCO's size or more gets the full threshold


def scaled_threshold(captions: int) -> int:
    return min(FREQUENCY_ABOVE, captions // CAPTIONS_PER_MENTION)


def match_concepts(
    images: Iterable[list[str]], frequency_above: int | None = None
) -> tuple[list[str], Iterator[list[int]]]:
    """From each image's captions: the sorted vocabulary, and each image's rows in it.

    A phrase counts as its longest ending in the vocabulary, so that one object gives one concept.
    """
    counts = Counter[str]()
    captions = 0
    mentioned: list[tuple[str, ...]] = []
    for texts in images:
        phrases = [sys.intern(phrase) for text in texts for phrase in noun_phrases(text)]
        counts.update(phrases)
        captions += len(texts)
        mentioned.append(tuple(set(phrases)))
    threshold = scaled_threshold(captions) if frequency_above is None else frequency_above
    frequent = {name for name, count in count_endings(counts).items() if count > threshold}
    concept_of = {
        phrase: concept
        for phrase in counts
        if (concept := next((name for name in endings(phrase) if name in frequent), None))
    }
    names = sorted(set(concept_of.values()))
    rows = {name: row for row, name in enumerate(names)}
    return names, (sorted({rows[concept_of[p]] for p in each if p in concept_of}) for each in mentioned)
