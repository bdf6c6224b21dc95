"""Choosing regions to train on, matching them to objects, and their losses."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torchvision.ops import box_iou

from ovd_trainer.data.batches import Batch
from ovd_trainer.data.negatives import Vocabulary
from ovd_trainer.models.base import Proposals, full_precision
from ovd_trainer.models.parts.boxes import DeltaWeights, encode, sample, with_image_numbers
from ovd_trainer.models.parts.open_corpus import mix_open_loss
from ovd_trainer.models.parts.proposer import small_weights
from ovd_trainer.recipe import TwoStageSettings

Scorer = Callable[[Tensor, Tensor], Tensor]  # region embeddings and texts to logits


class Matched(NamedTuple):
    """A micro-batch's regions, a row each."""

    boxes: Tensor
    images: Tensor  # int64
    objects: Tensor  # int64: the one in its image that it overlaps most
    overlaps: Tensor
    foreground: Tensor  # bool: whether by enough


class Predictor(nn.Module):
    """A region's features to its embedding in text space, and to class-agnostic box deltas."""

    def __init__(self, width: int, text_width: int) -> None:
        super().__init__()
        self.text = nn.Linear(width, text_width)
        self.hidden = nn.Linear(width, width)
        self.deltas = nn.Linear(width, 4)
        small_weights(self.deltas, 0.001)

    def forward(self, features: Tensor) -> tuple[Tensor, Tensor]:
        hidden = self.hidden(features).relu()
        with full_precision(features):
            deltas = self.deltas(hidden.float())
        return self.text(features), deltas


def sample_regions(
    proposals: Sequence[Proposals], batch: Batch, settings: TwoStageSettings, iou: float
) -> list[Tensor]:
    regions = []
    for each, truth, count in zip(proposals, batch.boxes, batch.counts, strict=True):
        boxes = torch.cat([each.boxes, truth[:count]])
        foreground = box_iou(boxes, truth).amax(dim=1) >= iou
        regions.append(
            boxes[torch.cat(sample(foreground, ~foreground, settings.regions, settings.foreground_share))]
        )
    return regions


def match_regions(regions: Sequence[Tensor], truth: Tensor, iou: float) -> Matched:
    """`truth` is padded with empty boxes, which overlap nothing."""
    best = [box_iou(boxes, own).nan_to_num().max(dim=1) for boxes, own in zip(regions, truth, strict=True)]
    overlaps, objects = map(torch.cat, zip(*best, strict=True))
    table = with_image_numbers(regions)
    return Matched(table[:, 1:], table[:, 0].long(), objects, overlaps, overlaps >= iou)


def class_loss(embeddings: Tensor, matched: Matched, vocabulary: Vocabulary, score: Scorer) -> Tensor:
    """Binary cross-entropy, summed over regions and over the texts that count for their images."""
    objects = (matched.images, matched.objects)
    foreground = matched.foreground[:, None]
    negative = vocabulary.active[matched.images] & ~(vocabulary.spared[objects] & foreground)

    def against(texts: Tensor) -> Tensor:
        logits = score(embeddings, texts)
        own = logits.gather(1, vocabulary.targets[objects][:, None])
        return (F.softplus(-own) * foreground).sum() + (F.softplus(logits) * negative).sum()

    loss = against(vocabulary.embeddings)
    moved = vocabulary.open_embeddings
    return loss if moved is None else mix_open_loss(loss, against(moved), vocabulary.open_weight)


def box_loss(deltas: Tensor, matched: Matched, truth: Tensor, weights: DeltaWeights) -> Tensor:
    """L1, summed over the foreground."""
    rows = matched.foreground.nonzero()[:, 0]
    wanted = encode(truth[matched.images[rows], matched.objects[rows]], matched.boxes[rows], weights)
    return (deltas[rows] - wanted).abs().sum()
