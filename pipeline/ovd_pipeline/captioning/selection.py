"""Finding the words, and then the varied captions, that fit their own crop and not its class in general."""

import numpy as np
import torch

from ovd_corpus.vectors import unit

VARIETY = 0.5  # what repeating a chosen caption costs, in standard deviations of fit
PUSH_LIMITS = -1.0, 4.0  # in logits


def word_pushes(words: torch.Tensor, contrasts: torch.Tensor) -> torch.Tensor:
    """[crops, words]: how well each word alone fits each crop, in standard deviations over the words."""
    fit = contrasts @ words.T
    fit = fit - fit.mean(dim=1, keepdim=True)
    return (fit / fit.square().mean(dim=1, keepdim=True).sqrt().clamp(min=1e-9)).clamp(*PUSH_LIMITS)


def choose_captions(texts: np.ndarray, contrast: np.ndarray, count: int) -> list[int]:
    """Rows of the text embeddings, best first. `contrast` is the crop's less the mean of its class's."""
    if len(texts) < 2:
        return list(range(len(texts)))
    fit = texts @ contrast
    fit = fit / max(fit.std(), 1e-9)
    departures = unit(texts - texts.mean(axis=0))  # a crop's captions are all alike; compare how they differ
    likeness = departures @ departures.T
    repetition = np.zeros(len(texts))
    chosen = []
    for _ in range(min(count, len(texts))):
        chosen.append(int(np.argmax(fit - VARIETY * repetition)))
        fit[chosen[-1]] = -np.inf
        repetition = np.maximum(repetition, likeness[chosen[-1]])
    return chosen
