import subprocess
import sys
from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from sklearn.preprocessing import normalize

from ovd_corpus.neighbours import open_classifier
from ovd_corpus.text_encoder import TextEncoder
from ovd_manifests.corpus import Concept

TEMPLATE = "a photo of a {}"
NAMES = ["airliner", "airplane", "banana", "couch", "dog", "puppy", "sofa", "stop sign", "volcano"]


def corpus_of(encoder):
    embeddings = encoder.encode([TEMPLATE.format(name) for name in NAMES])
    concepts = [Concept(name, ["test"]) for name in NAMES]
    return SimpleNamespace(concepts=concepts, embeddings=embeddings, template=TEMPLATE)


@pytest.fixture(scope="module")
def encoder(tiny_clip):
    return TextEncoder.load(tiny_clip)


@settings(max_examples=30)
@given(st.integers(0, 12), st.floats(0.3, 0.99), st.floats(0, 50), st.booleans())
def test_matches_the_formula(encoder, k, threshold, scale, has_own):
    corpus, classes = corpus_of(encoder), ["dog", "zebra", "sofa"]
    queries = encoder.encode([TEMPLATE.format(name) for name in classes])
    own = np.random.default_rng(0).normal(size=queries.shape) if has_own else None
    result = open_classifier(corpus, encoder, classes, own, k, threshold, scale)
    for row, name in enumerate(classes):
        scored = [(float(queries[row] @ t), n, t) for n, t in zip(NAMES, corpus.embeddings, strict=True)]
        top = [each for each in sorted(scored, reverse=True) if each[1] != name][:k]
        kept = [each for each in top if each[0] > threshold]
        terms = [(1.0, name, normalize(own)[row] if has_own else queries[row]), *kept]
        mixed = sum(np.exp(scale * s) * t.astype(float) for s, _, t in terms)
        mixed /= sum(np.exp(scale * s) for s, _, _ in terms)
        np.testing.assert_allclose(result.embeddings[row], mixed / np.linalg.norm(mixed), atol=1e-4)
        assert result.neighbours[row] == [n for _, n, _ in kept]


def test_real_clip_finds_synonyms_however_the_class_is_spelled():
    encoder = TextEncoder.load("RN50")
    result = open_classifier(corpus_of(encoder), encoder, ["Couch", "aeroplane", "Stop_Sign"])
    assert result.neighbours[0] == ["sofa"]
    assert result.neighbours[1][0] == "airplane"
    assert result.neighbours[2] == []  # itself is no neighbour
    assert result.classes_with_neighbours == 2 and "2 of 3" in result.summary()


def test_needs_neither_faiss_nor_the_tagger():
    code = (
        "import sys, ovd_corpus.neighbours; sys.exit(bool({'faiss', 'textblob', 'ray'} & set(sys.modules)))"
    )
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0
