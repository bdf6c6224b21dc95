"""What an English word can be. TextBlob's tagger gives its usual part of speech, and LemmInflect's dictionary
its other ones and its singular. Both ship their data in their packages.
"""

from enum import Enum, auto
from functools import cache, lru_cache
from typing import NamedTuple

from lemminflect import getAllLemmas
from textblob.en import lexicon, parser

from ovd_corpus.word_lists import object_names

MAX_LETTERS = 40
_PLURAL_AS_IT_IS = frozenset(
    {"people", "graffiti", "police", "cattle", "clothes", "scissors", "jeans", "pants", "shorts"}
)
_AUXILIARIES = frozenset({"is", "are", "was", "has", "have", "do", "does", "being"})


class Role(Enum):
    NOUN = auto()
    VERB = auto()
    PARTICIPLE = auto()
    ADJECTIVE = auto()  # numbers too
    DETERMINER = auto()  # possessives too
    PREPOSITION = auto()
    TO = auto()
    JOINER = auto()  # "and", a comma
    EDGE = auto()  # the start or end of a sentence
    OTHER = auto()


NOUN, VERB, PARTICIPLE, ADJECTIVE, DETERMINER, PREPOSITION, TO, JOINER, EDGE, OTHER = Role
_TAGS = {
    NOUN: "NN NNS NNP NNPS FW",
    VERB: "VB VBP VBZ",
    PARTICIPLE: "VBG VBN VBD",
    ADJECTIVE: "JJ JJR JJS CD",
    DETERMINER: "DT PRP$ POS",
    PREPOSITION: "IN",
    TO: "TO",
    JOINER: "CC ,",
    EDGE: ". : ( )",
}
_ROLES = {tag: role for role, tags in _TAGS.items() for tag in tags.split()}


class Word(NamedTuple):
    text: str
    role: Role  # its usual one
    singular: str = ""  # blank if it is never a noun
    is_plural: bool = False
    can_be_verb: bool = False


@lru_cache(maxsize=1 << 16)
def look_up(text: str) -> Word:
    if not text.replace("-", "").replace("'", "").isalpha() or len(text) > MAX_LETTERS:
        return Word(text, ADJECTIVE if text[0].isalnum() else _ROLES.get(lexicon.get(text), OTHER))
    tag = parser.find_tags([text])[0][1].partition("|")[0]
    lemmas = getAllLemmas(text)
    role = _ROLES.get(tag, OTHER)
    singulars = lemmas.get("NOUN", ())
    if text in object_names() or text.removesuffix("s") in object_names():
        role = role if _is_known(text) else NOUN  # otherwise the tagger guessed from its ending
    elif role is NOUN and "ADJ" in lemmas and not singulars:
        role = ADJECTIVE
    elif "-" in text and not _is_known(text):
        return Word(text, ADJECTIVE)
    if role is NOUN and not singulars:
        is_regular_plural = text.endswith("s") and not text.endswith(("ss", "us", "is"))
        stem = text[:-1]
        singulars = (stem if is_regular_plural and (_is_known(stem) or stem in object_names()) else text,)
    if text in _PLURAL_AS_IT_IS:
        return Word(text, NOUN, text, is_plural=True)
    if (
        not singulars
        or role not in (NOUN, VERB, PARTICIPLE, ADJECTIVE)
        or tag == "CD"
        or text in _AUXILIARIES
    ):
        return Word(text, role)
    if tag == "NN" and not text.endswith(("s", "men")):
        singular = text
    else:  # "leaves" are more often of "leaf" than of "leave"
        singular = min(
            singulars, key=lambda name: (name not in object_names(), name == text, lexicon.get(name) != "NN")
        )
    return Word(text, role, singular, singular != text or tag == "VBZ", "VERB" in lemmas)


def _is_known(text: str) -> bool:
    """Whether the tagger has seen this word in lower case, and so need not guess."""
    return text in lexicon


def is_word(text: str) -> bool:
    return _is_known(text) or bool(getAllLemmas(text))


def is_only_adjective(text: str) -> bool:
    word = look_up(text)
    return word.role in (ADJECTIVE, PARTICIPLE) and not word.singular


def common_noun(text: str) -> str:
    """The singular of a word that is usually a noun, and not a name or a guess; otherwise blank."""
    word = look_up(text)
    is_listed = "NOUN" in getAllLemmas(text) or text in object_names()
    is_usual = word.role is NOUN or (word.role is VERB and word.singular == text)
    return word.singular if is_listed and is_usual else ""


@cache
def object_pairs() -> frozenset[tuple[str, ...]]:
    """Two words that are one thing whatever their tags: "hot dog", "living room"."""
    return frozenset(tuple(name.split()) for name in object_names() if name.count(" ") == 1)
