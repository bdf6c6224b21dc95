"""The losses on images with captions: region-word and image-caption alignment, and NCE."""

from collections.abc import Sequence

import numpy as np
import torch
from scipy.optimize import linear_sum_assignment
from torch import Tensor
from torch.nn import functional as F

from ovd_trainer.data.captions import CaptionTexts
from ovd_trainer.models.parts.regions import Scorer


def alignment_losses(
    embeddings: Tensor, counts: Sequence[int], texts: CaptionTexts, score: Scorer
) -> dict[str, Tensor]:
    """Weighted. `embeddings` has `counts` rows for each image: its proposals, then the whole image."""
    ends = np.cumsum(counts)
    logits = score(embeddings, texts.words.embeddings)
    images, regions, words = _match_words(logits, texts.words.own, ends)
    whole = score(embeddings[(ends - 1).tolist()], texts.captions.embeddings)
    captions = texts.captions
    losses = {
        "word": F.softplus(-logits[regions, words]).sum()
        + _negatives(logits[regions], texts.words.negative[images]),
        "caption": (F.softplus(-whole) * captions.own).sum() + _negatives(whole, captions.negative),
    }
    if texts.centroids is not None and texts.word_clusters is not None:
        others = texts.word_clusters[words, None] != torch.arange(len(texts.centroids), device=words.device)
        losses["nce"] = _negatives(score(embeddings[regions], texts.centroids), others)
    return {name: texts.weights[name] * loss for name, loss in losses.items()}


def _negatives(logits: Tensor, counted: Tensor) -> Tensor:
    return (F.softplus(logits) * counted).sum()


def _match_words(logits: Tensor, own: Tensor, ends: np.ndarray) -> Tensor:
    """[(image, region, word), pairs]: each image's words and proposals, paired for the most similarity."""
    table = logits.detach().nan_to_num().cpu().numpy()
    pairs = []
    for image, (start, end, is_own) in enumerate(zip([0, *ends], ends, own.cpu().numpy(), strict=False)):
        rows, columns = linear_sum_assignment(table[start : end - 1, is_own], maximize=True)
        pairs.append(np.stack([np.full_like(rows, image), start + rows, np.flatnonzero(is_own)[columns]]))
    return torch.from_numpy(np.concatenate(pairs, axis=1)).to(logits.device)
