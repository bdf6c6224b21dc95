"""The nouns and noun compounds of English captions.

Where a word may be a noun or something else ("a man rides", "two teddy bears"), its neighbours decide.
"""

import re
from collections import Counter
from collections.abc import Iterable

from ovd_corpus.dictionary import (
    ADJECTIVE,
    DETERMINER,
    EDGE,
    JOINER,
    NOUN,
    PARTICIPLE,
    PREPOSITION,
    TO,
    VERB,
    Role,
    Word,
    look_up,
    object_pairs,
)
from ovd_corpus.names import concept_name
from ovd_corpus.word_lists import object_names

MAX_WORDS = 3  # a longer run of nouns keeps its last ones
_TOKEN = re.compile(r"'s\b|\w+(?:-\w+|'(?!s\b)\w+)*|[^\w\s]")
_ONE = frozenset({"a", "an", "one", "this", "another", "each", "every"})
_MANY = frozenset({"two", "three", "four", "five", "six", "several", "many", "few", "these", "those"})
_PERSONS = frozenset({"man", "woman", "person", "boy", "girl", "child", "guy", "lady", "someone"})
_PREPOSITION_PARTS = frozenset({("in", "front"), ("on", "top")})
_BEFORE_NOUNS = (DETERMINER, ADJECTIVE, PREPOSITION)
_END = Word("", EDGE)


def noun_phrases(caption: str) -> list[str]:
    """In order, each in the singular: "Two men hold tennis rackets" gives "man" and "tennis racket"."""
    words = [look_up(token) for token in _TOKEN.findall(concept_name(caption))]
    phrases: list[str] = []
    run: list[Word] = []
    before = _END
    earlier_role = EDGE
    role = EDGE
    opener = ""
    for word, after in zip([*words, _END], [*words[1:], _END, _END], strict=False):
        is_object = role in (VERB, PARTICIPLE) and earlier_role not in _BEFORE_NOUNS  # "men riding horses"
        is_pair = not is_object and (before.text, word.singular) in object_pairs()
        is_noun = word.singular and (is_pair or _is_noun(word, before, role, after, opener))
        earlier_role = role
        if is_noun:
            if is_pair and not run:
                run.append(before)
            elif run and before.is_plural and not is_pair:
                phrases.append(_phrase(run))
                run = []
            run.append(word)
            role = NOUN
        else:
            if run:
                phrases.append(_phrase(run))
                run = []
            role = VERB if word.role is NOUN else word.role
            if word.text in _ONE or word.text in _MANY or role not in (ADJECTIVE, PARTICIPLE):
                opener = word.text
        before = word
    return [phrase for phrase in phrases if len(phrase) > 1]


def endings(phrase: str) -> list[str]:
    """The phrase and its heads, longest first. A "pizza slice" is a slice, but a "hot dog" is no dog."""
    head = phrase.partition(" ")[2]
    return [phrase, *endings(head)] if len(head) > 1 and phrase not in object_names() else [phrase]


def count_endings(phrases: Counter[str]) -> Counter[str]:
    counts = Counter[str]()
    for phrase, count in phrases.items():
        counts.update(dict.fromkeys(endings(phrase), count))
    return counts


def count_concepts(captions: Iterable[str]) -> Counter[str]:
    """How often each noun and compound is mentioned, alone or as the head of a longer one."""
    return count_endings(Counter(phrase for caption in captions for phrase in noun_phrases(caption)))


def _is_noun(word: Word, before: Word, role: Role, after: Word, opener: str) -> bool:
    """For a word that can be one. `role` is the previous word's; `opener` began the phrase: "a", "two"."""
    if (before.text, word.text) in _PREPOSITION_PARTS:
        return False
    if word.role is ADJECTIVE:  # "an orange", but not "an orange cat" or "the cat is orange"
        ends_phrase = after.role not in (NOUN, ADJECTIVE, JOINER) and not _is_modified(after)
        is_head = role is NOUN and word.text in object_names()  # "counter top"
        return ends_phrase and (role in (DETERMINER, ADJECTIVE) or is_head or word.is_plural)
    if word.role is PARTICIPLE:  # "a drawing of"
        return role is DETERMINER and after.role in (PREPOSITION, EDGE)
    if not word.can_be_verb:
        return True
    if word.text.endswith("ing"):  # "a brick building", but not "a man skiing" or "people reading books"
        has_subject = before.is_plural or before.text in _PERSONS
        is_verb = has_subject or after.role in (DETERMINER, NOUN) or word.text not in object_names()
        return role in _BEFORE_NOUNS or not is_verb
    if role is NOUN:  # a verb agrees with its subject, and may have an object
        if before.is_plural or after.role is DETERMINER:
            return False
        if not word.is_plural or opener in _ONE:
            return not word.is_plural
        return word.role is NOUN or opener in _MANY or after.role in (EDGE, JOINER, PARTICIPLE, VERB)
    if role in _BEFORE_NOUNS or role is PARTICIPLE:
        return before.text != "that" or not word.is_plural
    if after.role is DETERMINER:
        return False
    if role is TO:
        return word.is_plural or (word.role is NOUN and after.role is not NOUN) or before.text != "to"
    is_thing = not word.is_plural or word.singular in object_names()  # "and bears", but not "and smiles"
    return word.role is NOUN or (role in (JOINER, EDGE) and is_thing)


def _is_modified(word: Word) -> bool:
    """Whether a seeming verb goes on with an adjective's phrase: "old bear", "old fashioned"."""
    return word.text.endswith("ed") or (word.role is VERB and bool(word.singular))


def _phrase(run: list[Word]) -> str:
    return " ".join([*(word.text for word in run[-MAX_WORDS:-1]), run[-1].singular])
