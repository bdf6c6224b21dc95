"""Class names that a captioner will misread, since it takes each as plain English."""

import json
import re
import shlex
from collections.abc import Sequence
from functools import cache
from typing import NamedTuple

from ovd_corpus.names import folded
from ovd_corpus.word_lists import clip_words, imagenet_synsets, object_names
from ovd_manifests.classes import ClassRecord

SHOWN = 12
EVERYDAY_WORDS = 5000  # of CLIP's; "car" and "tv" are among them, and "rbc" is not
LONGEST_ABBREVIATION = 5
_NEGATIONS = {"no", "non", "not", "without"}
_CASE_CHANGE = re.compile(r"(?<=[a-z]{2})(?=[A-Z][a-z])")


class Doubt(NamedTuple):
    reason: str
    mend: str  # a better name, or in capitals what to write


def name_advice(classes: Sequence[ClassRecord]) -> list[str]:
    """Lines about the first few unclear names, each with the option that mends it."""
    doubts = [(each, doubt) for each in classes if (doubt := doubt_about(each.name))]
    if not doubts:
        return []
    lines = [f"names that a captioner may misread: {len(doubts):,}"]
    for each, doubt in doubts[:SHOWN]:
        lines.append(f"  '{each.name}' {doubt.reason}: --set {_renaming(each.source_name, doubt.mend)}")
    return lines + ([f"  and {len(doubts) - SHOWN:,} more"] if len(doubts) > SHOWN else [])


def doubt_about(name: str) -> Doubt | None:
    if name.lower() in object_names() and not _is_abbreviation(name):
        return None
    spaced = _CASE_CHANGE.sub(" ", name)
    words = re.findall(r"[^\W\d]+", spaced)
    plain = [folded(word) for word in words]
    if not words or (len(words) == 1 and re.search(r"\d", name)):
        return Doubt("is a number or a code", "WHAT IT IS")
    if len(words) > 1 and _NEGATIONS.intersection(plain):
        return Doubt("names what is absent, and captions will describe that", "WHAT IS SEEN")
    if any(map(_is_abbreviation, words)):
        return Doubt("is abbreviated", "THE WORDS IN FULL")
    if doubt := _doubt_about_words(plain):
        return doubt
    if spaced != name or re.fullmatch(r"\w\w+([-./]\w\w+)+", name):
        return Doubt("is written as one word", " ".join(re.findall(r"\w+", spaced)).lower())
    return None


def _is_abbreviation(word: str) -> bool:
    lower = word.lower()
    looks_like_one = word.isupper() or (word.isascii() and not re.search("[aeiouy]", lower))
    is_short = word.isalpha() and 1 < len(word) <= LONGEST_ABBREVIATION
    return looks_like_one and is_short and lower not in _everyday_words() and lower not in _object_words()


def _doubt_about_words(words: list[str]) -> Doubt | None:
    others = [word for word in words if word not in _object_words()]
    if not others:
        return None
    from ovd_corpus.dictionary import is_only_adjective, is_word  # slow to import

    for word in others:
        forms = (word, word.removesuffix("s"))
        if not any(form in _everyday_words() or form in object_names() or is_word(form) for form in forms):
            return Doubt(f"has '{word}', which is no common English word", "PLAIN ENGLISH")
    if words[0] == "with" or all(map(is_only_adjective, words)):
        return Doubt("describes a thing without naming it", "WHAT IT IS")
    return None


def _renaming(label: str, phrase: str) -> str:
    """As a shell takes it. A dot or an equals sign cannot stand in a setting's key."""
    if re.fullmatch(r"[\w-]+", label):
        return f"names.{label}={shlex.quote(phrase)}"
    return shlex.quote("names=" + json.dumps({label: phrase}, ensure_ascii=not label.isprintable()))


@cache
def _object_words() -> frozenset[str]:
    """Of things' usual names only, since their other names include abbreviations."""
    return frozenset(word for names in imagenet_synsets() for word in re.findall(r"\w+", "".join(names[:1])))


@cache
def _everyday_words() -> frozenset[str]:
    return frozenset(clip_words()[:EVERYDAY_WORDS])
