"""Frozen CLIP's opinion of a region, which training on a few classes cannot wear away."""

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torchvision.ops import box_area

from ovd_trainer.models.base import text_similarity
from ovd_trainer.models.frozen_clip import tuning
from ovd_trainer.models.parts.boxes import centres_and_sizes, pool
from ovd_trainer.recipe import FrozenClipSettings

CLIP_STRIDE = 32


class ZeroShot(nn.Module):
    """CLIP can only say which of several texts fits best. So that a lone query has rivals, the model keeps
    its training classes and some common backgrounds."""

    references: Tensor  # unit vectors, padded with zeros
    is_trained: Tensor

    def __init__(self, settings: FrozenClipSettings, text_width: int) -> None:
        super().__init__()
        self.settings = settings
        self.register_buffer("references", torch.zeros(tuning.CAPACITY, text_width))
        self.register_buffer("is_trained", torch.zeros(tuning.CAPACITY, dtype=torch.bool))

    def remember(self, trained: np.ndarray, backgrounds: np.ndarray) -> None:
        trained = trained[: tuning.CAPACITY - len(backgrounds)]
        texts = np.concatenate(
            [trained, backgrounds[(backgrounds @ trained.T).max(axis=1) < tuning.SAME_TEXT]]
        )
        self.references.zero_()[: len(texts)] = torch.from_numpy(texts)
        self.is_trained.zero_()[: len(trained)] = True

    def forward(
        self,
        learnt: Tensor,
        embeddings: Tensor,
        cells: Tensor,
        regions: Tensor,
        sizes: Tensor,
        queries: Tensor,
    ) -> Tensor:
        """The geometric mean of the classifier's probabilities [regions, queries] and CLIP's.

        CLIP's embeddings are of the regions, and of the cells [images, height, width] of its last map.
        """
        same = text_similarity(queries, self.references) >= tuning.SAME_TEXT
        rivals = self.references[self.references.any(dim=1) & ~same.any(dim=0)]
        texts = torch.cat([F.normalize(queries, dim=-1), rivals])
        novel = ~(same & self.is_trained).any(dim=1)

        def opinion(features: Tensor) -> Tensor:
            return (tuning.CLIP_SCALE * text_similarity(features, texts)).softmax(dim=-1)[..., : len(queries)]

        share = torch.where(novel, self.settings.novel_share, self.settings.trained_share)
        scores = learnt ** (1 - share) * opinion(embeddings) ** share
        if novel.any():
            # CLIP sees a tie in any box around someone who wears one; the classifier knows a person.
            unclaimed = 1 - (learnt * ~novel).amax(dim=1, keepdim=True)
            wholeness = measure_wholeness(opinion(cells)[..., novel].permute(0, 3, 1, 2), regions, sizes)
            scores[:, novel] = (
                scores[:, novel] * unclaimed**tuning.UNCLAIMED_POWER * wholeness
            ).tanh()  # so at most 1
        return scores


def measure_wholeness(opinions: Tensor, regions: Tensor, sizes: Tensor) -> Tensor:
    """[regions, queries]: low where what CLIP sees in a region goes on around it, as it does around a part.

    `opinions` is a map [images, queries, height, width]; `regions` is [n, (image, corners)].
    """
    images = regions[:, 0].long()
    boxes = regions[:, 1:]
    sides = centres_and_sizes(boxes)[1]
    margins = (tuning.MARGIN * sides).clamp(min=CLIP_STRIDE)
    wider = torch.cat(
        [(boxes[:, :2] - margins).clamp(min=0), (boxes[:, 2:] + margins).minimum(sizes[images])], 1
    )
    within, around = (
        pool(opinions, torch.cat([regions[:, :1], each], dim=1), CLIP_STRIDE, 1).flatten(1)
        * box_area(each)[:, None]
        for each in (boxes, wider)
    )
    resolved = (sides.prod(dim=1, keepdim=True).sqrt() / (tuning.LEAST_CELLS * CLIP_STRIDE)).clamp(max=1)
    return (within / around.clamp(min=1e-12) / tuning.TYPICAL_SHARE) ** tuning.WHOLENESS_POWER * resolved
