import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from sklearn.cluster import KMeans
from sklearn.preprocessing import normalize

from ovd_corpus.clusters import spherical_kmeans, spread_seeds
from ovd_corpus.neighbours import nearest, nearest_clusters


def blobs(count, centres, seed=0):
    random = np.random.default_rng(seed)
    means = random.normal(size=(centres, 24))[random.integers(centres, size=count)]
    return normalize(1 + means + 0.7 * random.normal(size=means.shape)).astype(np.float32)


def distortion(vectors, centroids):
    return (1 - (vectors @ normalize(centroids).T).max(axis=1)).sum()


@pytest.mark.parametrize("clusters", [16, 200])
def test_the_objective_is_as_good_as_scikit_learns(clusters):
    vectors = blobs(4000, 300)
    reference = KMeans(clusters, random_state=0).fit(vectors).cluster_centers_
    assert distortion(vectors, spherical_kmeans(vectors, clusters, 0, 20)) < 1.01 * distortion(
        vectors, reference
    )


def test_every_vector_counts():
    """FAISS by itself would take 256 of them for one centroid."""
    vectors = blobs(2000, 50)
    expected = normalize(vectors.mean(axis=0, keepdims=True))
    np.testing.assert_allclose(spherical_kmeans(vectors, 1, 0, 2), expected, atol=1e-5)


def test_the_seed_decides_the_centroids():
    vectors = blobs(500, 40)
    one, same, other = (spherical_kmeans(vectors, 20, seed, 5) for seed in (0, 0, 1))
    assert np.array_equal(one, same) and not np.array_equal(one, other)


@settings(max_examples=25)
@given(st.integers(1, 40), st.integers(0, 30), st.integers(1, 70))
def test_any_size_gives_unit_centroids_even_with_repeated_vectors(clusters, spare, distinct):
    vectors = blobs(distinct, 5)[np.arange(clusters + spare) % distinct]
    assert len(set(spread_seeds(vectors, clusters, 0))) == clusters
    lengths = np.linalg.norm(spherical_kmeans(vectors, clusters, 0, 3), axis=1)
    np.testing.assert_allclose(lengths, np.ones(clusters), atol=1e-4)


def test_search_in_blocks_matches_a_full_sort(monkeypatch):
    monkeypatch.setattr("ovd_corpus.neighbours.BLOCK", 150)
    queries, vectors = blobs(31, 5, seed=1), blobs(50, 5)
    order = np.argsort(-queries @ vectors.T)
    assert np.array_equal(nearest(queries, vectors, 7)[0], order[:, :7])
    assert np.array_equal(nearest_clusters(queries, vectors), order[:, 0])
