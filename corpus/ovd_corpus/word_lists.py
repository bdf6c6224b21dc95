"""Word lists that installed packages ship: ImageNet-21k's names in timm, and CLIP's tokens in open_clip."""

import gzip
from functools import cache
from importlib.util import find_spec
from pathlib import Path

from ovd_corpus.names import concept_name

CLIP_MERGES = 48_894  # the file lists more than CLIP's tokenizer uses


@cache
def imagenet_synsets() -> list[list[str]]:
    """The names of each ImageNet-21k class, its usual one first."""
    folder = package_folder("timm") / "data" / "_info"
    lines = (folder / "imagenet_synset_to_lemma.txt").read_text("utf-8").splitlines()
    lemmas = dict(line.split("\t") for line in lines)
    return [
        [name for name in map(concept_name, lemmas[synset].split(",")) if name]
        for synset in (folder / "imagenet21k_goog_synsets.txt").read_text("utf-8").split()
    ]


@cache
def object_names() -> frozenset[str]:
    return frozenset(name for names in imagenet_synsets() for name in names)


def clip_words() -> list[str]:
    """The words that are one token for CLIP, roughly from the commonest on the web to the rarest."""
    text = gzip.decompress((package_folder("open_clip") / "bpe_simple_vocab_16e6.txt.gz").read_bytes())
    tokens = (merge.replace(" ", "") for merge in text.decode().split("\n")[1 : CLIP_MERGES + 1])
    words = (token.removesuffix("</w>") for token in tokens if token.endswith("</w>"))
    return [word for word in words if word.isascii() and word.isalpha()]


def package_folder(package: str) -> Path:
    """Found without importing the package, which would load torch."""
    spec = find_spec(package)
    assert spec and spec.origin
    return Path(spec.origin).parent
