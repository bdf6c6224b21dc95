"""Frozen CLIP's opinion of a region, which training on a few classes cannot wear away."""

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from ovd_trainer.models.base import full_precision, text_similarity
from ovd_trainer.recipe import FrozenClipSettings

CLIP_SCALE = 50.0  # half CLIP's own, which is too sure of regions
CAPACITY = 1024  # reference texts. Rarer classes than fit are scored as novel ones
SAME_TEXT = 0.99  # the cosine from which a query is taken to be a reference
BACKGROUNDS = (
    *("background", "object", "person", "wall", "floor", "ceiling", "window", "door", "furniture", "cloth"),
    *("sky", "ground", "grass", "tree", "water", "snow", "road", "building", "fence", "sign"),
)


class ZeroShot(nn.Module):
    """CLIP can only say which of several texts fits best. So that a lone query has rivals, the model keeps
    its training classes and some common backgrounds."""

    references: Tensor  # unit vectors, padded with zeros
    is_trained: Tensor

    def __init__(self, settings: FrozenClipSettings, text_width: int) -> None:
        super().__init__()
        self.settings = settings
        self.register_buffer("references", torch.zeros(CAPACITY, text_width))
        self.register_buffer("is_trained", torch.zeros(CAPACITY, dtype=torch.bool))

    def remember(self, trained: np.ndarray, backgrounds: np.ndarray) -> None:
        trained = trained[: CAPACITY - len(backgrounds)]
        texts = np.concatenate([trained, backgrounds[(backgrounds @ trained.T).max(axis=1) < SAME_TEXT]])
        self.references.zero_()[: len(texts)] = torch.from_numpy(texts)
        self.is_trained.zero_()[: len(trained)] = True

    def forward(self, probabilities: Tensor, clip_embeddings: Tensor, queries: Tensor) -> Tensor:
        """The geometric mean of the classifier's probabilities [regions, queries] and CLIP's."""
        with full_precision(queries):
            same = text_similarity(queries, self.references) >= SAME_TEXT
            rivals = self.references[self.references.any(dim=1) & ~same.any(dim=0)]
            texts = torch.cat([F.normalize(queries, dim=-1), rivals])
            opinion = (CLIP_SCALE * text_similarity(clip_embeddings, texts)).softmax(dim=-1)[
                :, : len(queries)
            ]
            was_trained = (same & self.is_trained).any(dim=1)
            share = torch.where(was_trained, self.settings.trained_share, self.settings.novel_share)
            # CLIP sees a tie in any box around someone who wears one; the classifier knows a person.
            unclaimed = 1 - (probabilities * was_trained).amax(dim=1, keepdim=True) * ~was_trained
            return probabilities ** (1 - share) * opinion**share * unclaimed**2
