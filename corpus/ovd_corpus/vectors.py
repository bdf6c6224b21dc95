"""Embeddings as directions."""

import numpy as np


def unit(vectors: np.ndarray) -> np.ndarray:
    """float32, scaled to length one along the last axis. Zero stays zero."""
    vectors = vectors.astype(np.float32)
    return vectors / np.linalg.norm(vectors, axis=-1, keepdims=True).clip(min=1e-12)
