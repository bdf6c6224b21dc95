"""GOAT and OCC, which any detector's proposals and classifier can take."""

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from ovd_trainer.models.base import full_precision
from ovd_trainer.recipe import GoatSettings

TINY = 1e-12


class Goat(nn.Module):
    """A feature's mean cosine with a set of texts, which is its one dot product with their mean."""

    mean_text: Tensor

    def __init__(self, settings: GoatSettings, width: int, text_width: int) -> None:
        super().__init__()
        self.settings = settings
        self.projection = nn.Linear(width, text_width, bias=False)
        self.register_buffer("mean_text", torch.zeros(text_width))

    def aim(self, texts: np.ndarray) -> None:
        self.mean_text.copy_(torch.from_numpy(texts.mean(axis=0)))

    def forward(self, features: Tensor, queries: Tensor | None = None) -> Tensor:
        """[..., width] to float32 [..., 1]. `queries` are given at test time only."""
        weight = self.projection.weight
        mean_text = self.mean_text
        if queries is not None and self.settings.test_vectors == "queries":
            mean_text = F.normalize(queries, dim=-1).mean(dim=0)
        if weight.shape[1] < weight.shape[0]:  # the projection's length, without making it
            squares = (features @ (weight.T @ weight)).float() * features
        else:
            squares = self.projection(features).float().square()
        with full_precision(features):
            products = features.float() @ (mean_text @ weight)[:, None]
            return self.settings.weight * products * squares.sum(dim=-1, keepdim=True).clamp(min=TINY).rsqrt()


def build_goat(settings: GoatSettings, width: int, text_width: int) -> Goat | None:
    """It draws no random numbers from the rest of the model, which so starts the same with or without it."""
    with torch.random.fork_rng(devices=[]):
        return Goat(settings, width, text_width) if settings.weight else None


def mix_open_loss(usual: Tensor, on_open_texts: Tensor, weight: float) -> Tensor:
    return (usual + weight * on_open_texts) / (1 + weight)
