"""A corpus's report: its clusters' sizes, nearest concepts and silhouette, and a map."""

from typing import NamedTuple

import numpy as np
from sklearn.decomposition import PCA
from sklearn.manifold import TSNE
from sklearn.metrics import silhouette_score

from ovd_corpus.neighbours import nearest
from ovd_manifests.corpus import Corpus
from ovd_pipeline.reports.page import render
from ovd_pipeline.reports.summary import STAND_IN_NOTE, note_lines, source_counts

NEAREST = 10
SCORED = 10_000  # concepts; the silhouette's cost grows with the square
MAPPED = 3000
WIDTH = 1100
HEIGHT = 760
MARGIN = 40
LETTER_WIDTH = 7
LINE_HEIGHT = 14


class Cluster(NamedTuple):
    number: int  # its row among the centroids
    size: int
    nearest: list[str]


class Clustering(NamedTuple):
    clusters: list[Cluster]  # largest first
    labels: np.ndarray  # each concept's cluster
    mean_cosine: float
    silhouette: float | None


class Point(NamedTuple):
    name: str
    cluster: int
    x: int
    y: int


def corpus_page(corpus: Corpus) -> str:
    shuffled = np.random.default_rng(0).permutation(len(corpus.concepts))
    clusterings = [measure_clusters(corpus, count, shuffled[:SCORED]) for count in corpus.cluster_counts]
    rows = shuffled[:MAPPED]
    coarsest = clusterings[0]
    points = [
        Point(corpus.concepts[row].name, int(coarsest.labels[row]), x, y)
        for row, (x, y) in zip(rows, _lay_out(corpus.embeddings[rows]).tolist(), strict=True)
    ]
    manifest = corpus.manifest
    return render(
        "corpus.html",
        title=f"Corpus: {corpus.store.show()}",
        manifest=manifest,
        sources=source_counts(manifest),
        notes=note_lines(manifest.counts) + ([STAND_IN_NOTE] if manifest.settings["stand_in"] else []),
        clusterings=clusterings,
        scored=len(shuffled[:SCORED]),
        map={
            "width": WIDTH,
            "height": HEIGHT,
            "points": points,
            "labels": _labels(points, coarsest.clusters),
        },
    )


def measure_clusters(corpus: Corpus, count: int, scored: np.ndarray) -> Clustering:
    """The silhouette is of the rows in `scored`."""
    labels, cosines = (each[:, 0] for each in nearest(corpus.embeddings, corpus.centroids(count), 1))
    sizes = np.bincount(labels, minlength=count)
    members = np.split(np.lexsort((-cosines, labels)), sizes.cumsum()[:-1])
    clusters = [
        Cluster(number, len(rows), [corpus.concepts[row].name for row in rows[:NEAREST]])
        for number, rows in enumerate(members)
    ]
    silhouette = None
    if 1 < len(set(labels[scored])) < len(scored):
        silhouette = float(silhouette_score(corpus.embeddings[scored], labels[scored], metric="cosine"))
    return Clustering(
        sorted(clusters, key=lambda each: -each.size), labels, float(cosines.mean()), silhouette
    )


def _lay_out(vectors: np.ndarray) -> np.ndarray:
    """Whole pixels on the map, [vectors, 2]."""
    places = np.eye(len(vectors), 2)  # too few to arrange
    if len(vectors) > 3:
        reduced = PCA(min(50, *vectors.shape), random_state=0).fit_transform(vectors)
        places = TSNE(perplexity=min(30, len(vectors) / 3), max_iter=500, random_state=0).fit_transform(
            reduced
        )
    places = (places - places.min(axis=0)) / np.ptp(places, axis=0).clip(1e-9)
    return (MARGIN + places * (WIDTH - 2 * MARGIN, HEIGHT - 2 * MARGIN)).round().astype(int)


def _labels(points: list[Point], clusters: list[Cluster]) -> list[Point]:
    """Each cluster's nearest concept in the middle of its points, where that covers no larger cluster's."""
    labels: list[Point] = []
    for cluster in clusters:
        if places := [(point.x, point.y) for point in points if point.cluster == cluster.number]:
            x, y = np.median(places, axis=0).astype(int).tolist()
            label = Point(cluster.nearest[0], cluster.number, x, y)
            if not any(_overlap(label, other) for other in labels):
                labels.append(label)
    return labels


def _overlap(one: Point, other: Point) -> bool:
    reach = LETTER_WIDTH * (len(one.name) + len(other.name)) / 2
    return abs(one.x - other.x) < reach and abs(one.y - other.y) < LINE_HEIGHT
