"""One spelling for each concept, and the text that stands for it in the CLIP space."""

import unicodedata
from collections.abc import Iterable

_PLAIN = str.maketrans({"_": " ", "\u2019": "'", "\u2018": "'", "\ufeff": "", "\u200b": "", "\0": ""})


def normalise(name: str) -> str:
    """Lower case with single spaces. Blank if the name has no letter."""
    text = " ".join(unicodedata.normalize("NFKC", name).translate(_PLAIN).lower().split())
    return text if any(map(str.isalpha, text)) else ""


def concept_texts(names: Iterable[str], template: str) -> list[str]:
    """What is embedded for concepts, and for whatever is compared with them."""
    return [template.replace("{}", normalise(name) or name) for name in names]
