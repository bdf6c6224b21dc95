"""Proposals scored by how well they overlap an object. Nine cells learn each one, so few images will do."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torchvision.ops import box_iou, generalized_box_iou_loss

from ovd_trainer.data.batches import Batch
from ovd_trainer.data.negatives import Vocabulary
from ovd_trainer.models.base import Proposals, full_precision
from ovd_trainer.models.frozen_clip import tuning
from ovd_trainer.models.parts.boxes import around, cell_centres, centres_and_sizes
from ovd_trainer.models.parts.open_corpus import Goat
from ovd_trainer.models.parts.proposer import Dense, Proposer, by_cell

STRIDES = (8, 16, 32, 64)


def normed_convolution(inputs: int, width: int, side: int = 3, stride: int = 1) -> nn.Sequential:
    return nn.Sequential(
        nn.Conv2d(inputs, width, side, stride, side // 2, bias=False), nn.GroupNorm(width // 8, width)
    )


def block(width: int, stride: int = 1) -> nn.Sequential:
    return normed_convolution(width, width, stride=stride).append(nn.ReLU(inplace=True))


class OverlapProposer(Proposer):
    def __init__(self, width: int, goat: Goat | None) -> None:
        super().__init__()
        self.tower = nn.Sequential(block(width), block(width))
        self.goat = goat
        self.outputs = nn.Conv2d(width, 5, 3, padding=1)  # the logit, and four log distances in strides
        nn.init.normal_(self.outputs.weight, std=tuning.PROPOSER_STD)
        self.outputs.bias = nn.Parameter(
            torch.tensor([math.log(tuning.OBJECT_PRIOR)] + [tuning.FIRST_LOG_DISTANCE] * 4)
        )

    def forward(self, maps: Sequence[Tensor], queries: Tensor | None = None) -> Dense:
        hidden = [self.tower(level) for level in maps[: len(STRIDES)]]
        with full_precision(maps[0]):
            outputs = torch.cat([by_cell(self.outputs(level.float())) for level in hidden], dim=1)
        logits = outputs[..., :1]
        if self.goat is not None:
            logits = logits + self.goat(torch.cat([by_cell(level) for level in hidden], dim=1), queries)
        levels = [
            F.pad(cell_centres(level.shape[2], level.shape[3], stride, logits.device), (0, 1), value=stride)
            for level, stride in zip(hidden, STRIDES, strict=True)
        ]
        cells = torch.cat(levels)
        distances = outputs[..., 1:].clamp(max=tuning.MAX_LOG_DISTANCE).exp()
        return Dense(
            logits[..., 0], distances, cells, cells[:, :2] - cells[:, 2:] / 2, list(map(len, levels))
        )

    def losses(self, dense: Dense, batch: Batch, vocabulary: Vocabulary) -> dict[str, Tensor]:
        """The quality focal loss (Li et al. 2020), and generalised IoU."""
        cells = dense.places
        each_image = []
        for logits, offsets, inside, truth in zip(
            dense.logits, dense.offsets, dense.inside(batch.images.sizes), batch.boxes, strict=True
        ):
            boxes, scores = self.decode(logits, offsets, cells)
            overlaps, objects = assign(cells, boxes.detach(), scores.detach() * inside, truth)
            entropy = F.binary_cross_entropy_with_logits(logits, overlaps, reduction="none")
            misplaced = generalized_box_iou_loss(boxes[overlaps > 0], truth[objects[overlaps > 0]], "sum")
            sums = torch.stack(
                [
                    (entropy * (scores - overlaps).square() * inside).sum(),
                    tuning.PROPOSAL_BOX_WEIGHT * misplaced,
                ]
            )
            each_image.append(2 * sums / (overlaps.count_nonzero() + tuning.TYPICAL_POSITIVES))
        totals = torch.stack(each_image).sum(dim=0) / vocabulary.step_images
        return {"proposal_class": totals[0], "proposal_giou": totals[1]}

    def decode(self, logits: Tensor, offsets: Tensor, places: Tensor) -> Proposals:
        return Proposals(around(places[:, :2], offsets * places[:, 2:]), logits.sigmoid())


def assign(cells: Tensor, boxes: Tensor, scores: Tensor, truth: Tensor) -> tuple[Tensor, Tensor]:
    """Each cell's overlap with its object, or 0 if it has none, and that object.

    An object takes those cells within it, on its levels, that are central and already predict it best.
    """
    centres, sizes = centres_and_sizes(truth)
    strides = cells[:, 2:]
    best_strides = (sizes.prod(dim=1).sqrt() / tuning.CELLS_ACROSS).clamp(STRIDES[0], STRIDES[-1])
    on_level = (best_strides / strides).log2().abs() <= 1
    reach = (sizes / 2).maximum(tuning.LEAST_REACH * strides[:, None])
    off_centre = ((cells[:, None, :2] - centres).abs() / reach).amax(dim=-1)
    overlaps = box_iou(boxes, truth).nan_to_num()
    fit = (overlaps + tuning.FIT_OVERLAP_FLOOR) ** tuning.FIT_OVERLAP_POWER * scores[
        :, None
    ] ** tuning.FIT_SCORE_POWER
    fit = fit * (tuning.FIT_DISTANCE_LIMIT - off_centre) * (on_level & (off_centre < 1))
    chosen = (fit > 0) & (fit >= fit.topk(min(tuning.POSITIVES, len(fit)), dim=0).values[-1])
    return (overlaps * chosen).max(dim=1)
