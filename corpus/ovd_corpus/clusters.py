"""Seeded spherical k-means with FAISS, on its GPUs if it was built with them."""

import faiss
import numpy as np

SEEDS_PER_ROUND = 64  # their candidates are drawn together, so that one matrix product scores them all


def spherical_kmeans(vectors: np.ndarray, clusters: int, seed: int, iterations: int) -> np.ndarray:
    """Unit centroids, float32 [clusters, width], of every one of the vectors."""
    vectors = np.array(vectors, np.float32, order="C")
    faiss.normalize_L2(vectors)
    kmeans = faiss.Kmeans(
        vectors.shape[1],
        clusters,
        niter=iterations,
        spherical=True,
        seed=seed,
        min_points_per_centroid=1,
        max_points_per_centroid=len(vectors),  # FAISS would otherwise train on a sample
        gpu=faiss.get_num_gpus() > 0,
    )
    kmeans.train(vectors, init_centroids=vectors[spread_seeds(vectors, clusters, seed)])
    return np.asarray(kmeans.centroids)


def spread_seeds(vectors: np.ndarray, count: int, seed: int) -> list[int]:
    """Rows chosen by greedy k-means++. FAISS's own random rows end in clearly worse clusters."""
    random = np.random.default_rng(seed)
    trials = 2 + int(np.log(count))
    chosen = [int(random.integers(len(vectors)))]
    closeness = vectors @ vectors[chosen[0]]  # of each vector to its nearest seed
    while len(chosen) < count:
        weights = np.maximum(1 - closeness.astype(np.float64), 1e-12)
        weights[chosen] = 0
        steps = min(SEEDS_PER_ROUND, len(chosen), count - len(chosen))
        each = min(trials, (len(vectors) - len(chosen)) // steps)
        candidates = random.choice(len(vectors), (steps, each), replace=False, p=weights / weights.sum())
        similarities = (vectors[candidates.ravel()] @ vectors.T).reshape(steps, each, -1)
        for rows, options in zip(candidates, similarities, strict=True):
            np.maximum(options, closeness, out=options)
            best = options.sum(axis=1, dtype=np.float64).argmax()
            chosen.append(int(rows[best]))
            closeness = options[best]
    return chosen
