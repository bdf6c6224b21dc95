"""Every way in which a name is respelt: as a class's phrase, as a corpus's concept, and for comparing."""

import re
import unicodedata
from collections.abc import Iterable

_PLAIN = str.maketrans({"_": " ", "\u2019": "'", "\u2018": "'", "\ufeff": "", "\u200b": "", "\0": ""})


def phrase(label: str) -> str:
    """A dataset's label as people write it: `bow_(weapon)` is `bow (weapon)`. Blank if it says nothing."""
    text = " ".join(re.sub(r"[_\x00-\x1f]", " ", unicodedata.normalize("NFC", label)).split())
    return text if any(map(str.isalnum, text)) else ""


def concept_name(name: str) -> str:
    """As a corpus stores it: in lower case, with single spaces. Blank if the name has no letter."""
    text = " ".join(unicodedata.normalize("NFKC", name).translate(_PLAIN).lower().split())
    return text if any(map(str.isalpha, text)) else ""


def folded(name: str) -> str:
    """Without case, accents or underscores, for comparing word by word."""
    letters = unicodedata.normalize("NFKD", name.casefold().replace("_", " "))
    if letters.isascii():  # as nearly every caption is, and the loop below is slow
        return letters
    return "".join(letter for letter in letters if not unicodedata.combining(letter))


def name_key(name: str) -> str:
    """Equal for names that differ only in case, accents, spacing or punctuation."""
    return re.sub(r"\W", "", folded(name))


def concept_texts(names: Iterable[str], template: str) -> list[str]:
    """What is embedded for concepts, and for whatever is compared with them."""
    return [template.replace("{}", concept_name(name) or name) for name in names]
