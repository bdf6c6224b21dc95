"""CenterNet2's proposals: a heatmap of objects' centres, and each cell's distances to its box's sides."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torchvision.ops import generalized_box_iou_loss

from ovd_trainer.data.batches import Batch
from ovd_trainer.data.negatives import Vocabulary
from ovd_trainer.models.base import Proposals, full_precision
from ovd_trainer.models.parts.boxes import around, cell_centres, centres_and_sizes
from ovd_trainer.models.parts.open_corpus import Goat
from ovd_trainer.models.parts.proposer import Dense, Proposer, by_cell, small_weights
from ovd_trainer.recipe import CenterNet2Settings

# For each stride, the half-diagonals of the boxes that belong to it.
LEVELS = {8: (0, 80), 16: (64, 160), 32: (128, 320), 64: (256, 640), 128: (512, math.inf)}
PRIOR = 0.01
FIRST_DISTANCE = 8.0
ALPHA = 0.25
FLOOR = 1e-4  # of probabilities, and of the heatmap
SURE = 0.85  # a cell that scores above this is never a negative


class Targets(NamedTuple):
    """One image's, a row for each cell."""

    heat: Tensor
    centres: Tensor  # how many objects have this cell as their positive
    regressed: Tensor  # bool
    distances: Tensor  # [cells, (left, top, right, bottom)] in strides, where regressed


def locate_cells(height: int, width: int, device: torch.device) -> list[Tensor]:
    """For each level of an image, [cells, (x, y, stride, least and greatest half-diagonal)]."""
    levels = []
    for stride, reach in LEVELS.items():
        centres = cell_centres(-(-height // stride), -(-width // stride), stride, device)
        levels.append(
            torch.cat([centres, *(torch.full_like(centres[:, :1], each) for each in (stride, *reach))], 1)
        )
    return levels


def heatmap_targets(cells: Tensor, boxes: Tensor) -> Targets:
    if not len(boxes):
        zeros = torch.zeros_like(cells[:, 0])
        return Targets(zeros, zeros, zeros.bool(), torch.zeros_like(cells[:, :4]))
    points = cells[:, None, :2]
    strides = cells[:, None, 2:3]
    centres, sizes = centres_and_sizes(boxes)
    half_diagonals = sizes.norm(dim=-1) / 2
    on_level = (cells[:, 3:4] <= half_diagonals) & (half_diagonals <= cells[:, 4:5])
    cells_apart = ((points / strides).floor() - (centres / strides).floor()).abs().amax(dim=-1)
    spread = (
        (points - centres).square().sum(dim=-1)
        * (cells_apart > 0)
        / (2 * sizes.prod(dim=-1) / 81).clamp(min=16)
    )
    heat = (-spread.amin(dim=1)).exp()
    within = ((boxes[:, :2] < points) & (points < boxes[:, 2:])).all(dim=-1)
    nearest, objects = spread.masked_fill(~(on_level & within & (cells_apart <= 1)), math.inf).min(dim=1)
    distances = (
        torch.cat([cells[:, :2] - boxes[objects, :2], boxes[objects, 2:] - cells[:, :2]], 1) / cells[:, 2:3]
    )
    positives = (on_level & (cells_apart == 0)).sum(dim=1, dtype=heat.dtype)
    return Targets(heat * (heat >= FLOOR), positives, nearest.isfinite(), distances)


def batch_targets(cells: Tensor, batch: Batch) -> Targets:
    each = [
        heatmap_targets(cells, boxes[:count]) for boxes, count in zip(batch.boxes, batch.counts, strict=True)
    ]
    return Targets(*map(torch.stack, zip(*each, strict=True)))


def count_targets(batch: Batch) -> Tensor:
    """The positives and the regressed cells, by which the losses are divided."""
    _, height, width, _ = batch.images.pixels.shape
    targets = batch_targets(torch.cat(locate_cells(height, width, batch.boxes.device)), batch)
    return torch.stack([targets.centres.sum(), targets.regressed.sum()])


class HeatmapProposer(Proposer):
    def __init__(self, settings: CenterNet2Settings, goat: Goat | None) -> None:
        super().__init__()
        width = settings.width
        self.tower = nn.Sequential()
        for _ in range(settings.convolutions):
            norm = nn.GroupNorm(min(32, width // 4), width)
            self.tower.extend([nn.Conv2d(width, width, 3, padding=1), norm, nn.ReLU(inplace=True)])
        self.outputs = nn.Conv2d(width, 5, 3, padding=1)  # the logit, and four distances
        small_weights(self)
        self.outputs.bias = nn.Parameter(torch.tensor([math.log(PRIOR / (1 - PRIOR))] + [FIRST_DISTANCE] * 4))
        self.scales = nn.Parameter(torch.ones(len(LEVELS)))
        self.goat = goat

    def forward(self, maps: Sequence[Tensor], queries: Tensor | None = None) -> Dense:
        hidden = [self.tower(level) for level in maps[: len(LEVELS)]]
        with full_precision(maps[0]):
            outputs = [by_cell(self.outputs(level.float())) for level in hidden]
        logits = torch.cat([level[..., :1] for level in outputs], dim=1)
        if self.goat is not None:
            logits = logits + self.goat(torch.cat([by_cell(level) for level in hidden], dim=1), queries)
        distances = torch.cat(
            [each[..., 1:] * scale for each, scale in zip(outputs, self.scales, strict=True)], 1
        )
        height, width = (min(LEVELS) * side for side in maps[0].shape[2:])
        levels = locate_cells(height, width, logits.device)
        cells = torch.cat(levels)
        return Dense(
            logits[..., 0], distances.relu(), cells, cells[:, :2] - cells[:, 2:3] / 2, list(map(len, levels))
        )

    def losses(self, dense: Dense, batch: Batch, vocabulary: Vocabulary) -> dict[str, Tensor]:
        assert vocabulary.step_counts is not None
        positives, regressed = vocabulary.step_counts.clamp(min=1)
        targets = batch_targets(dense.places, batch)
        p = dense.logits.sigmoid().clamp(FLOOR, 1 - FLOOR)
        missed = -ALPHA * (1 - p).square() * p.log() * targets.centres
        counted = (p < SURE) & dense.inside(batch.images.sizes)
        mistaken = -(1 - ALPHA) * (1 - targets.heat) ** 4 * p.square() * (1 - p).log() * counted
        guessed, true = (around(0.0, each[targets.regressed]) for each in (dense.offsets, targets.distances))
        return {
            "proposal_class": (missed + mistaken).sum() / 2 / positives,
            "proposal_giou": generalized_box_iou_loss(guessed, true, "sum") / regressed,
        }

    def decode(self, logits: Tensor, offsets: Tensor, places: Tensor) -> Proposals:
        p = logits.sigmoid()
        return Proposals(around(places[:, :2], offsets * places[:, 2:3]), p.sqrt() * (p > FLOOR))
