"""The set loss: focal, L1 and GIoU, matched anew for each decoder layer and for the encoder's proposals."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F
from torchvision.ops import box_convert

from ovd_trainer.data.batches import Batch
from ovd_trainer.data.negatives import Vocabulary
from ovd_trainer.models.detr.matching import Matches, match
from ovd_trainer.models.open_corpus import mix_open_loss
from ovd_trainer.recipe import DetrSettings

ALPHA = 0.25  # of the focal loss, whose gamma is 2
TINY_AREA = 1e-12


class Scored(NamedTuple):
    logits: Tensor  # [layers, images, queries, columns]
    boxes: Tensor  # [layers, images, queries, (centre x, centre y, width, height)], as fractions of the image


class Criterion:
    def __init__(self, settings: DetrSettings) -> None:
        self.settings = settings
        self.costs, self.negative_sum = _costs, _negative_sum

    def compile_parts(self) -> None:
        """Fuse the two parts that work on large tensors."""
        self.costs = torch.compile(_costs, dynamic=True)
        self.negative_sum = torch.compile(_negative_sum, dynamic=True)

    def __call__(
        self,
        decoded: Scored,
        proposals: Scored,
        batch: Batch,
        vocabulary: Vocabulary,
        open_logits: Tensor | None = None,
    ) -> dict[str, Tensor]:
        """`open_logits` are OCC's. They are held to the matching that the usual ones gave."""
        boxes = box_convert(batch.boxes / batch.images.sizes.repeat(1, 2)[:, None], "xyxy", "cxcywh")
        weights = self.settings.class_weight, self.settings.l1_weight, self.settings.giou_weight
        with torch.no_grad():
            own_logits = decoded.logits.take_along_dim(vocabulary.targets[None, :, None], dim=-1)
            stages = (own_logits, decoded.boxes), (proposals.logits, proposals.boxes)
            costs = [
                self.costs(logits.detach().mT, guesses.detach(), boxes, weights) for logits, guesses in stages
            ]
        named, proposed = match(costs, batch.counts)

        counted = vocabulary.active[None, :, None].expand_as(decoded.logits).clone()
        counted[named[:3]] &= ~vocabulary.spared[named.image, named.target]
        columns, focal = vocabulary.targets[named.image, named.target], self.settings.class_loss == "focal"
        sums = self._sums(decoded, named, columns, counted, boxes, focal)
        if open_logits is not None:
            open_loss = self._class_sum(open_logits, named, columns, counted, focal)
            sums["class"] = mix_open_loss(sums["class"], open_loss, vocabulary.open_weight)
        if not focal:  # as the paper prints it: a mean over queries, not over objects
            queries = vocabulary.step_images * decoded.logits.shape[2]
            sums["class"] = sums["class"] * max(vocabulary.step_objects, 1) / queries

        counted = torch.ones_like(proposals.logits, dtype=torch.bool)
        counted[proposed[:3]] = counted.new_zeros(())
        proposal_sums = self._sums(
            proposals, proposed, torch.zeros_like(proposed.query), counted, boxes, True
        )
        sums |= {f"proposal_{name}": value for name, value in proposal_sums.items()}
        return {name: value / max(vocabulary.step_objects, 1) for name, value in sums.items()}

    def _sums(
        self, scored: Scored, pairs: Matches, columns: Tensor, negatives: Tensor, boxes: Tensor, focal: bool
    ) -> dict[str, Tensor]:
        guessed, true = scored.boxes[pairs[:3]], boxes[pairs.image, pairs.target]
        return {
            "class": self._class_sum(scored.logits, pairs, columns, negatives, focal),
            "l1": self.settings.l1_weight * (guessed - true).abs().sum(),
            "giou": self.settings.giou_weight * (1 - generalised_iou(guessed, true)).sum(),
        }

    def _class_sum(
        self, logits: Tensor, pairs: Matches, columns: Tensor, negatives: Tensor, focal: bool
    ) -> Tensor:
        positives = _positive_loss(logits[(*pairs[:3], columns)], focal).sum()
        return self.settings.class_weight * (positives + self.negative_sum(logits, negatives, focal))


def generalised_iou(one: Tensor, other: Tensor) -> Tensor:
    """Of centre-and-size boxes [..., 4] that broadcast against each other."""
    overlaps, hulls = [], []
    for axis in (0, 1):
        mean_side = (one[..., axis + 2] + other[..., axis + 2]) / 2
        half_difference = (one[..., axis + 2] - other[..., axis + 2]).abs() / 2
        apart = torch.maximum((one[..., axis] - other[..., axis]).abs(), half_difference)
        overlaps.append((mean_side - apart).clamp(min=0))
        hulls.append(mean_side + apart)
    overlap, hull = overlaps[0] * overlaps[1], (hulls[0] * hulls[1]).clamp(min=TINY_AREA)
    union = (one[..., 2] * one[..., 3] + other[..., 2] * other[..., 3] - overlap).clamp(min=TINY_AREA)
    return overlap / union + union / hull - 1


def _positive_loss(logits: Tensor, focal: bool = True) -> Tensor:
    return F.softplus(-logits) * (ALPHA * (-logits).sigmoid().square() if focal else 1)


def _negative_loss(logits: Tensor, focal: bool = True) -> Tensor:
    return F.softplus(logits) * ((1 - ALPHA) * logits.sigmoid().square() if focal else 1)


def _negative_sum(logits: Tensor, counted: Tensor, focal: bool) -> Tensor:
    return (_negative_loss(logits, focal) * counted).sum()


def _costs(logits: Tensor, guessed: Tensor, true: Tensor, weights: tuple[float, float, float]) -> Tensor:
    """[layers, images, targets, queries], from logits that broadcast to that."""
    guessed, true = guessed[:, :, None], true[None, :, :, None]
    cost = weights[0] * (_positive_loss(logits) - _negative_loss(logits))
    for side in range(4):
        cost = cost + weights[1] * (guessed[..., side] - true[..., side]).abs()
    return cost - weights[2] * generalised_iou(guessed, true)
