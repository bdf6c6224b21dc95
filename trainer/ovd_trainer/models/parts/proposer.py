"""What the proposal generators share."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torchvision.ops import nms

from ovd_trainer.data.batches import Batch
from ovd_trainer.data.negatives import Vocabulary
from ovd_trainer.models.base import Proposals
from ovd_trainer.models.parts.boxes import clip, has_area


class Dense(NamedTuple):
    """A prediction for every place: an anchor or a cell. All are float32."""

    logits: Tensor  # [images, places]
    offsets: Tensor  # [images, places, 4]
    places: Tensor  # [places, …]: where each is, as its proposer describes it
    origins: Tensor  # [places, (x, y)]: the top left of its cell
    level_sizes: list[int]

    def inside(self, sizes: Tensor) -> Tensor:
        """bool [images, places]: not in the padding."""
        return (self.origins < sizes[:, None]).all(dim=-1)


class Proposer(nn.Module, ABC):
    @abstractmethod
    def forward(self, maps: Sequence[Tensor], queries: Tensor | None = None) -> Dense: ...

    @abstractmethod
    def losses(self, dense: Dense, batch: Batch, vocabulary: Vocabulary) -> dict[str, Tensor]: ...

    @abstractmethod
    def decode(self, logits: Tensor, offsets: Tensor, places: Tensor) -> Proposals:
        """Boxes and scores for some of an image's places. A score of 0 rules one out."""

    @torch.no_grad()
    def select(self, dense: Dense, sizes: Tensor, limits: tuple[int, int], overlap: float) -> list[Proposals]:
        """Each level's best `limits[0]`, suppressed together, and the best `limits[1]` of those."""
        logits = dense.logits.masked_fill(~dense.inside(sizes), -torch.inf)
        first = 0
        best = []
        for level in logits.split(dense.level_sizes, dim=1):
            best.append(first + level.topk(min(limits[0], level.shape[1])).indices)
            first += level.shape[1]
        proposals = []
        for image, rows in enumerate(torch.cat(best, dim=1)):
            boxes, scores = self.decode(logits[image, rows], dense.offsets[image, rows], dense.places[rows])
            boxes = clip(boxes, sizes[image])
            usable = (has_area(boxes) & (scores > 0)).nonzero()[:, 0]
            kept = usable[nms(boxes[usable], scores[usable], overlap)[: limits[1]]]
            proposals.append(Proposals(boxes[kept], scores[kept]))
        return proposals


def small_weights(module: nn.Module, std: float = 0.01) -> None:
    for layer in module.modules():
        if isinstance(layer, nn.Conv2d | nn.Linear) and layer.bias is not None:
            nn.init.normal_(layer.weight, std=std)
            nn.init.zeros_(layer.bias)


def by_cell(features: Tensor) -> Tensor:
    """[images, channels, height, width] to [images, cells, channels]."""
    return features.flatten(2).mT
