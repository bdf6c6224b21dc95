"""Choosing, among many sampled captions, varied ones that fit their own crop and not its class in general."""

import numpy as np

VARIETY = 0.5  # what repeating a chosen caption costs, in standard deviations of fit


def choose_captions(texts: np.ndarray, crop: np.ndarray, typical: np.ndarray, count: int) -> list[int]:
    """Rows of the text embeddings, best first. `typical` is the mean embedding of the class's crops."""
    if len(texts) < 2:
        return list(range(len(texts)))
    fit = texts @ (crop - typical)
    fit = fit / max(fit.std(), 1e-9)
    departures = texts - texts.mean(axis=0)  # all of a crop's captions are alike; compare how they differ
    departures /= np.maximum(np.linalg.norm(departures, axis=1, keepdims=True), 1e-9)
    likeness, repetition, chosen = departures @ departures.T, np.zeros(len(texts)), []
    for _ in range(min(count, len(texts))):
        chosen.append(int(np.argmax(fit - VARIETY * repetition)))
        fit[chosen[-1]] = -np.inf
        repetition = np.maximum(repetition, likeness[chosen[-1]])
    return chosen
