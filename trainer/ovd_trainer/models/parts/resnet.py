"""Quicker forms of two parts of a ResNet, with the same weights and results."""

from itertools import pairwise
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torchvision.ops import FrozenBatchNorm2d


class _FoldedNorm(FrozenBatchNorm2d):
    """Keeps its statistics, which the convolution before it applies."""

    def forward(self, features: Tensor) -> Tensor:
        return features


class _FoldedConvolution(nn.Conv2d):
    norms: tuple[Any]  # in a tuple, so that it is not a child module a second time

    def forward(self, features: Tensor) -> Tensor:
        (norm,) = self.norms
        scale = norm.weight * (norm.running_var + norm.eps).rsqrt()
        weight = self.weight * scale[:, None, None, None]
        return self._conv_forward(features, weight, norm.bias - norm.running_mean * scale)


def fold_norms(body: nn.Module) -> None:
    """Scale convolutions' weights, where a frozen normalisation would scale their far larger output."""
    for module in body.modules():
        for first, second in pairwise(module.children()):
            if type(first) is nn.Conv2d and first.bias is None and type(second) is FrozenBatchNorm2d:
                first.__class__ = _FoldedConvolution
                second.__class__ = _FoldedNorm
                vars(first)["norms"] = (second,)


def attention_pool(pool: Any, features: Tensor) -> Tensor:
    """CLIP's, for [regions, channels, side, side], at a thirtieth of its arithmetic.

    Only the mean token's query matters. So the key weights are applied to that query rather than to every
    token, and the value weights after the tokens are mixed. The key bias moves all of a head's scores alike.
    """
    positions = pool.positional_embedding
    side = features.shape[2]
    if len(positions) != side * side + 1:
        grid = positions[1:].T.unflatten(1, (-1, round((len(positions) - 1) ** 0.5)))
        grid = F.interpolate(grid[None], (side, side), mode="bilinear")[0]
        positions = torch.cat([positions[:1], grid.flatten(1).T])
    tokens = features.flatten(2).mT
    tokens = torch.cat([tokens.mean(dim=1, keepdim=True), tokens], dim=1) + positions
    keys, values = (each.weight.unflatten(0, (pool.num_heads, -1)) for each in (pool.k_proj, pool.v_proj))
    queries = pool.q_proj(tokens[:, 0]).unflatten(1, (pool.num_heads, -1)) * keys.shape[1] ** -0.5
    attention = (torch.einsum("rhd,hdc->rhc", queries, keys) @ tokens.mT).softmax(dim=-1)
    mixed = torch.einsum("rhc,hdc->rhd", attention @ tokens, values)
    return pool.c_proj(mixed.flatten(1) + pool.v_proj.bias)
