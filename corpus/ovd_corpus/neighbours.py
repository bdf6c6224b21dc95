"""Searching a corpus with plain NumPy: the open-corpus classifier (OCC), and the cluster of a word."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from ovd_corpus.encoders import Encoder
from ovd_corpus.names import concept_texts
from ovd_corpus.vectors import unit
from ovd_manifests.corpus import Corpus
from ovd_manifests.errors import UserError

BLOCK = 1 << 24  # similarities held at a time


class OpenClassifier(NamedTuple):
    embeddings: np.ndarray  # float32 [classes, width], unit vectors
    neighbours: list[list[str]]  # the concepts mixed into each class, nearest first, without itself

    @property
    def classes_with_neighbours(self) -> int:
        return sum(map(bool, self.neighbours))

    def summary(self) -> str:
        return (
            f"OCC: {self.classes_with_neighbours:,} of {len(self.neighbours):,} classes found neighbours "
            f"in the corpus, {sum(map(len, self.neighbours)):,} in all"
        )


def open_classifier(
    corpus: Corpus,
    encoder: Encoder,
    names: Sequence[str],
    own: np.ndarray | None = None,
    k: int = 10,
    threshold: float = 0.9,
    scale: float = 30.0,
) -> OpenClassifier:
    """Each class as a softmax-weighted mean of itself and its `k` nearest concepts above `threshold`.

    It takes names, since the search must embed them exactly as the concepts were: the same name under other
    prompts is often below the threshold. `own` ([classes, width]) is what each class itself contributes to
    its mean, such as the classifier's prompt ensemble; without it, that is the vector searched with.
    """
    if encoder.width != corpus.embeddings.shape[1]:
        raise UserError(f"{corpus.store.show()} was embedded by another encoder, {corpus.text_encoder.name}")
    texts = concept_texts(names, corpus.template)
    queries = encoder.encode(texts)
    concept_names = [concept.name for concept in corpus.concepts]
    row_of = {text: row for row, text in enumerate(concept_texts(concept_names, corpus.template))}

    rows, similarities = nearest(queries, corpus.embeddings, k + 1)  # one may be the class itself
    is_other = rows != np.array([row_of.get(text, -1) for text in texts])[:, None]
    kept = is_other & (is_other.cumsum(axis=1) <= k) & (similarities > threshold)
    # Relative to the class's own weight, whose similarity is 1.
    weights = np.where(kept, np.exp(scale * (similarities - 1)), 0).astype(np.float32)
    mixed = unit(queries if own is None else own)
    for rank in range(rows.shape[1]):
        mixed += weights[:, rank, None] * corpus.embeddings[rows[:, rank]]
    found = [[concept_names[row] for row in each[mask]] for each, mask in zip(rows, kept, strict=True)]
    return OpenClassifier(unit(mixed), found)


def nearest_clusters(vectors: np.ndarray, centroids: np.ndarray) -> np.ndarray:
    """Each vector's cluster, int64 [vectors]."""
    return nearest(vectors, centroids, 1)[0][:, 0]


def nearest(queries: np.ndarray, vectors: np.ndarray, k: int) -> tuple[np.ndarray, np.ndarray]:
    """The rows of each query's `k` largest dot products, largest first, and those products: [queries, k]."""
    k = min(k, len(vectors))
    step = max(1, BLOCK // len(vectors))
    rows = np.zeros((len(queries), k), np.int64)
    products = np.zeros((len(queries), k), np.float32)
    for start in range(0, len(queries), step):
        block = queries[start : start + step].astype(np.float32, copy=False) @ vectors.T
        top = block.argmax(axis=1)[:, None] if k == 1 else np.argpartition(block, -k, axis=1)[:, -k:]
        top = np.take_along_axis(top, np.argsort(-np.take_along_axis(block, top, 1), kind="stable"), 1)
        rows[start : start + step] = top
        products[start : start + step] = np.take_along_axis(block, top, 1)
    return rows, products
