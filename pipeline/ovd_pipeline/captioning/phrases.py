"""The text rules: how an answer is begun, when a caption has ended, and whether it is worth keeping."""

import re

from ovd_corpus.names import name_key

_IRREGULAR_PLURALS = {"people", "men", "women", "children", "feet", "teeth", "geese", "mice", "cattle"}
# A full stop after one of these may not end the sentence: "St. Paul", "U.S. flag", "3.5 inch".
_ABBREVIATION = re.compile(r"(\d|\b([^\W\d_]|st|mt|dr|mr|mrs|ms|jr|sr|no|vs|www|ave|inc|co))\.$", re.I)
_SENTENCE_END = re.compile(r"[.!?][\"'\u201d\u2019)]*$")
_CUT_OFF = re.compile(
    r"(\b(?:an|the|and|or|but|of|with|which|whose|while|as|its|their|says|reads)|(?-i:\ba)|[,;:-]|\.\.|\u2026)"
    r"[\s.!?]*$",
    re.I,
)
# Without a full stop, these too show that more was to come.
_UNFINISHED = re.compile(r"\b(in|on|at|to|for|from|by|near|is|are|has|have|that|his|her)$", re.I)
_PICTURE_TALK = re.compile(
    r"\b(?:the|this) (?:image|picture|photo(?:graph)?|frame|shot|scene)\b(?! frame| of)"
    r"|\b(?:back|fore)ground\b|\bin the bottom\W*$",
    re.I,
)
# Words that are never sampled. They describe the picture or quote the lettering and numbers that small
# captioners invent. Left and right go too: they place the object in its crop, and training flips images.
_WEEDS = re.compile(
    r'.*["\u201c\u201d].*| [\'\u2018]| ?(?:blur\w*|backgrounds?|foreground|backdrop)'
    r"| (?:focus|unfocused|pixel\w*|images?|left|right|visible|shown|depicted|pictured"
    r"|says?|saying|reads|written|writing|words?|text|letters?|lettering|label+ed|(?:en)?titled?)",
    re.I | re.S,
)
_NUMBER = re.compile(r"[\d\u00bc-\u00be]")


def has_number(text: str) -> bool:
    return bool(_NUMBER.search(text))


def is_weed(token: str) -> bool:
    return bool(_WEEDS.fullmatch(token))


def has_weed(text: str) -> bool:
    return any(map(is_weed, re.findall(r" ?(?:\w+|\S)", f" {text.strip()}")))


def may_open(text: str, after_name: bool) -> bool:
    """Whether a sample may begin so. The name must stay a word of its own: "cup" may not become "cupcake"."""
    return bool(re.match(r" \w|,(?!\S)" if after_name else r" ?\w", text))


def first_sentence(text: str, has_stopped: bool) -> str:
    """Empty if the text breaks off: at a new line, or at its end unless the captioner stopped by itself."""
    line, _, rest = text.partition("\n")
    for word in re.finditer(r"\S+", line):
        if ends_sentence(line[: word.end()]):
            return line[: word.end()]
    return line.rstrip() if has_stopped and not rest else ""


def talks_about_picture(continuation: str) -> bool:
    return bool(_PICTURE_TALK.search(continuation))


def naming_pattern(name: str) -> re.Pattern[str]:
    """Finds the name as whole words, singular or plural, without its qualifier."""
    words = re.findall(r"\w+", name.partition(" (")[0]) or [name]
    stem = re.sub(r"(?:ies|y|(?<=[^su])s)$", "", words[-1]) if len(words[-1]) > 3 else words[-1]
    joined = r"[\W_]?".join(map(re.escape, [*words[:-1], stem]))
    return re.compile(rf"(?<!\w){joined}(?:y|ies|e?s)?(?!\w)", re.I)


def answer_opening(name: str) -> str:
    """The start of the captioner's answer. The article makes it carry on; it is not stored."""
    last_word = name.partition(" (")[0].rpartition(" ")[2].lower()
    if last_word in _IRREGULAR_PLURALS or re.search(r"[^su]s$", last_word):
        return f" The {name}"
    return f" An {name}" if re.match(r"(?!uni|ute|ur|uk|eu)[aeiou]", name, re.I) else f" A {name}"


def ends_sentence(text: str) -> bool:
    return bool(_SENTENCE_END.search(text)) and not _ABBREVIATION.search(text) and _is_balanced(text)


def is_finished(continuation: str) -> bool:
    """Whether what the captioner wrote before stopping says something and is whole."""
    return (
        bool(name_key(continuation))
        and continuation.isprintable()
        and "\ufffd" not in continuation
        and _is_balanced(continuation)
        and not _CUT_OFF.search(continuation)
        and not _UNFINISHED.search(continuation)
    )


def _is_balanced(text: str) -> bool:
    quotes = text.count('"') + text.count("\u201c") + text.count("\u201d")
    return quotes % 2 == 0 and text.count("(") == text.count(")")
