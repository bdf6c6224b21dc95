"""Hungarian matching of objects to predictions, for all layers and images at once."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from scipy.optimize import linear_sum_assignment
from torch import Tensor

WORST = 1e6  # stands in for a cost that is not finite, so that the loss can report it


class Matches(NamedTuple):
    """int64, an entry for each matched pair."""

    layer: Tensor
    image: Tensor
    query: Tensor
    target: Tensor

    @property
    def predictions(self) -> tuple[Tensor, Tensor, Tensor]:
        """An index into [layers, images, queries]."""
        return self.layer, self.image, self.query


def match(costs: Sequence[Tensor], counts: Sequence[int]) -> list[Matches]:
    """The cheapest pairs for each cost tensor [layers, images, targets, queries].

    Among n targets, some best matching gives each one of its n cheapest queries. Only those leave the device:
    a few dozen of the encoder's 20,000 tokens. The first copy is the only wait for the device's work.
    """
    shortlists = [
        cost.nan_to_num(WORST, WORST, -WORST).topk(min(cost.shape[2:]), largest=False) for cost in costs
    ]
    on_host = [(values.cpu().numpy(), queries.cpu().numpy()) for values, queries in shortlists]
    pairs = [torch.from_numpy(_assign(values, queries, counts)) for values, queries in on_host]
    return [Matches(*each.to(costs[0].device, non_blocking=True)) for each in pairs]


def _assign(costs: np.ndarray, queries: np.ndarray, counts: Sequence[int]) -> np.ndarray:
    pairs = [np.zeros((4, 0), np.int64)]
    for layer, image in np.ndindex(costs.shape[:2]):
        if count := counts[image]:
            shortlist = np.s_[layer, image, :count, :count]
            candidates, columns = np.unique(queries[shortlist], return_inverse=True)
            table = np.full((count, len(candidates)), np.inf)
            np.put_along_axis(table, columns.reshape(count, -1), costs[shortlist], axis=1)
            targets, chosen = linear_sum_assignment(table)
            pairs.append(np.stack(np.broadcast_arrays(layer, image, candidates[chosen], targets)))
    return np.concatenate(pairs, axis=1)
