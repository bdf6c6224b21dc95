"""Recognising names that would leak a held-out class into training. In doubt, a name is a leak."""

import re
from collections.abc import Iterable
from typing import Literal, NamedTuple

import msgspec

from ovd_corpus.names import folded
from ovd_manifests.errors import UserError
from ovd_pipeline.datasets.formats.coco import Category, CocoImage
from ovd_pipeline.datasets.source import id_text, read_json

# What follows one of these is not the head of the name before it: "chime on the porch" is a chime.
_PHRASE_BREAK = re.compile(
    r"[(),/;&]|\b(?:of|on|in|at|to|for|with|from|by|near|under|over|above|below|behind|beside|next|against"
    r"|around|inside|along|and|or|is|are|has|have|that|\w{3,}ing (?=an? |the |on |in |from ))\b"
)
_ENDINGS = [
    *((ending, ending + "es") for ending in ("o", "s", "x", "z", "sh", "ch")),
    *(("", "s"), ("y", "ies"), ("f", "ves"), ("fe", "ves"), ("us", "i"), ("ium", "ia"), ("eau", "eaux")),
    *(
        ("man", "men"),
        ("ouse", "ice"),
        ("oot", "eet"),
        ("ooth", "eeth"),
        ("oose", "eese"),
        ("child", "children"),
    ),
]
MIN_FUSED = 5  # letters: "blackleather" ends in leather, but "wheel" in no eel
MAX_WORDS = 6  # that one held-out name may be spelt in
NameMatch = Literal["anywhere", "head"]


class LvisValidation(NamedTuple):
    image_ids: set[str]  # which are COCO's
    rare_names: list[str]
    base_names: list[str]


class _File(msgspec.Struct):
    images: list[CocoImage]
    categories: list[Category]


def read_lvis_validation(path: str) -> LvisValidation:
    file = read_json(path, _File)
    names: dict[bool, list[str]] = {True: [], False: []}
    for category in file.categories:
        names[category.frequency == "r"] += [str(category.name), *category.synonyms]
    if not file.images or not names[True]:
        raise UserError(f"{path} is not LVIS's validation file: it lists no images, or no rare categories")
    return LvisValidation({id_text(image.id) for image in file.images}, names[True], names[False])


class NameFilter:
    def __init__(
        self,
        held_out: Iterable[str],
        allowed: Iterable[str],
        exempt: Iterable[str] = (),
        match: NameMatch = "anywhere",
    ) -> None:
        """`allowed` names pass although a part of them is held out; `exempt` ones pass whatever they are."""
        self.held_out, self.allowed, self.exempt = map(_spellings, (held_out, allowed, exempt))
        self.match = match

    def matches(self, name: str) -> bool:
        text = folded(name)
        whole = "".join(_words(text))
        if whole in self.exempt:
            return False
        if whole in self.held_out or whole in self.allowed:
            return whole in self.held_out
        if self.match == "anywhere":
            return self._has_held_out_part(re.findall(r"[^\W\d]+", " ".join(_words(text))))
        return any(self._has_held_out_head(_words(part)) for part in (text, *_PHRASE_BREAK.split(text)))

    def mentions(self, text: str) -> set[str]:
        """The held-out names anywhere in a sentence."""
        words = _words(folded(text))
        spans = (words[start : start + length] for start in range(len(words)) for length in (1, 2, 3))
        return {" ".join(span) for span in spans if "".join(span) in self.held_out}

    def _has_held_out_part(self, words: list[str]) -> bool:
        """Whether some run of the words is held out, and is not just a part of a name that may pass."""
        runs = {
            (start, stop): "".join(words[start:stop])
            for start in range(len(words))
            for stop in range(start + 1, min(start + MAX_WORDS, len(words)) + 1)
        }
        passing = [
            place
            for place, run in runs.items()
            if run in self.exempt or (run in self.allowed and run not in self.held_out)
        ]
        for (start, stop), run in runs.items():
            is_held_out = run in self.held_out or (stop - start == 1 and self._is_fused(run))
            if is_held_out and not any(first <= start and stop <= last for first, last in passing):
                return True
        return False

    def _is_fused(self, word: str) -> bool:
        """Whether a held-out name begins or ends it: "liquorbottle", "footlocker", "coiled"."""
        stem = word.removesuffix("s")
        starts = [stem[:length] for length in range(MIN_FUSED, len(stem))]
        ends = [word[start:] for start in range(3, len(stem) - MIN_FUSED + 1)]
        return any(part in self.held_out for part in (*starts, *ends, word.removesuffix("ed")))

    def _has_held_out_head(self, words: list[str]) -> bool:
        while words and words[-1].isdigit():  # "chime 2"
            words.pop()
        whole = "".join(words)
        if not whole or whole in self.held_out or whole in self.allowed:
            return whole in self.held_out
        heads = ["".join(words[start:]) for start in range(1, len(words))]
        if words[-1] not in self.allowed and words[-1] not in self.exempt:
            stem = len(words[-1].removesuffix("s"))
            heads += [words[-1][start:] for start in range(3, stem - MIN_FUSED + 1)]
        return any(head in self.held_out for head in heads)


def _words(text: str) -> list[str]:
    return re.findall(r"\w+", re.sub(r"['\u2019]", "", text))


def _spellings(names: Iterable[str]) -> set[str]:
    """Each name without spaces or punctuation: with and without its qualifier, singular and plural."""
    spellings: set[str] = set()
    for name in map(folded, names):
        for words in filter(None, (_words(name), _words(re.sub(r"\(.*?\)", " ", name)))):
            spellings.update("".join(words[:-1]) + form for form in _number_forms(words[-1]))
    return spellings


def _number_forms(noun: str) -> set[str]:
    """Every singular and plural that the noun could have. A wrong one is no word, so it matches nothing."""
    forms = {noun}
    for singular, plural in _ENDINGS:
        if noun.endswith(singular):
            forms.add(noun.removesuffix(singular) + plural)
        if noun.endswith(plural) and not noun.endswith(("ss", "us")):
            forms.add(noun.removesuffix(plural) + singular)
    return forms
