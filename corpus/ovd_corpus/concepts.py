"""Putting sources of concepts together, and the sources that need no dataset."""

from collections.abc import Mapping

from ovd_corpus.word_lists import clip_words, imagenet_synsets
from ovd_manifests.corpus import Concept

IMAGENET = "imagenet21k"
CLIP_NOUNS = "clip_nouns"
SYNONYMS = "imagenet21k_synonyms"
STAND_IN_SIZE = 28_000  # with ImageNet's own names
MIN_LETTERS = 3  # shorter tokens are mostly abbreviations

Sources = dict[str, Mapping[str, int]]  # each source's normalised names, with their mentions or 0


def merge_sources(sources: Sources) -> list[Concept]:
    """Sorted by name, since k-means depends on the order."""
    found: dict[str, list[str]] = {}
    for source in sorted(sources):
        for name in sources[source]:
            found.setdefault(name, []).append(source)
    return [
        Concept(name, found[name], sum(sources[source][name] for source in found[name]))
        for name in sorted(found)
    ]


def imagenet_source() -> Sources:
    return {IMAGENET: {names[0]: 0 for names in imagenet_synsets() if names}}


def stand_in_sources() -> Sources:
    """In place of caption concepts: nouns that are frequent enough on the web to be one CLIP token, and then
    the ImageNet synonyms made of the most frequent such words.
    """
    from ovd_corpus.dictionary import common_noun  # slow to load

    ranks = {word: rank for rank, word in enumerate(clip_words())}
    nouns = {noun for noun in map(common_noun, ranks) if len(noun) >= MIN_LETTERS}
    taken = nouns.union(imagenet_source()[IMAGENET])
    rarest_word = {
        name: max(ranks[word] for word in name.split())
        for names in imagenet_synsets()
        for name in names[1:]
        if name not in taken and len(name) >= MIN_LETTERS and all(word in ranks for word in name.split())
    }
    synonyms = sorted(rarest_word, key=lambda name: (rarest_word[name], name))
    room = max(0, STAND_IN_SIZE - len(taken))
    return {CLIP_NOUNS: dict.fromkeys(nouns, 0), SYNONYMS: dict.fromkeys(synonyms[:room], 0)}
