"""A vision tower that spends less on small crops, by token merging (Bolya et al., 2023).

A crop of 80 pixels is enlarged to 512, so most of its 1,024 patches repeat their neighbours. After a few of
the first layers, those most alike become one, which attention counts as many times as it has patches.
"""

import math
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import normalize

MERGE_AFTER = (0, 2, 4)  # layers
FEWEST = 0.25  # of the patches
MULTIPLE = 32  # few sizes, since oneDNN builds a kernel for each


def patch_counts(patches: int, scale: float) -> dict[int, int]:
    """How many are left after each merging layer, for a crop whose side was `scale` times the tower's."""
    share = max(FEWEST, scale)
    counts = {}
    left = patches
    for number, layer in enumerate(MERGE_AFTER, 1):
        wanted = MULTIPLE * math.ceil(patches * share ** (number / len(MERGE_AFTER)) / MULTIPLE)
        if wanted < left:
            counts[layer] = wanted
            left = wanted
    return counts


def encode_merging(layers: Any, states: Tensor, counts: dict[int, int]) -> Tensor:
    """One crop's states, [patches, width], through the layers. Merged patches all get their group's."""
    side = math.isqrt(len(states))
    groups = torch.arange(len(states))  # of each patch
    may_move = (groups + groups // side) % 2 == 0  # a chessboard
    sizes = torch.ones(len(states), 1)
    for number, layer in enumerate(layers):
        weights = sizes.T.log().to(states.dtype) if len(states) < len(groups) else None
        states = layer(states[None], weights)[0]
        if number in counts:
            targets = _pair_up(layers[number + 1].layer_norm1(states), may_move, counts[number])
            sums = torch.zeros(counts[number], states.shape[1]).index_add_(0, targets, states * sizes)
            sizes = torch.zeros(counts[number], 1).index_add_(0, targets, sizes)
            states = (sums / sizes).to(states.dtype)
            groups = targets[groups]
            may_move = torch.arange(len(states)) % 2 == 0
    return states[groups]


def _pair_up(features: Tensor, may_move: Tensor, count: int) -> Tensor:
    """Each row's number among `count` rows, once the movers with the closest matches have joined them."""
    movers = may_move.nonzero()[:, 0]
    stayers = (~may_move).nonzero()[:, 0]
    features = normalize(features.float(), dim=1)
    likeness, matches = (features[movers] @ features[stayers].T).max(dim=1)
    moved = likeness.topk(len(features) - count).indices
    targets = torch.arange(len(features))
    targets[movers[moved]] = stayers[matches[moved]]
    return targets.unique(return_inverse=True)[1]
