"""A DETR's loss: objects are matched one to one with predictions, which take focal, L1 and GIoU losses."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F
from torchvision.ops import box_convert

from ovd_corpus.compiling import Compiler
from ovd_trainer.data.batches import Batch
from ovd_trainer.data.negatives import Vocabulary
from ovd_trainer.models.parts.matching import Matches
from ovd_trainer.models.parts.open_corpus import mix_open_loss

TINY_AREA = 1e-12


class Scored(NamedTuple):
    logits: Tensor  # [layers, images, queries, columns]
    boxes: Tensor  # [layers, images, queries, (centre x, centre y, width, height)], as fractions of the image


class SetLoss:
    """The costs for `matching.match`, and the losses of its pairs. Both use the same weights.

    `true` is always what `true_boxes` gives. Losses are sums, which the caller divides.
    """

    def __init__(
        self, class_weight: float, l1_weight: float, giou_weight: float, alpha: float = 0.25
    ) -> None:
        """`alpha` is the focal loss's, whose gamma is 2."""
        self.class_weight = class_weight
        self.l1_weight = l1_weight
        self.giou_weight = giou_weight
        self.alpha = alpha
        self._costs = _costs
        self._negative_sum = _negative_sum

    def compile_parts(self, compiler: Compiler) -> None:
        """Fuse the two parts that work on large tensors."""
        self._costs = compiler.function(_costs)
        self._negative_sum = compiler.function(_negative_sum)

    @torch.no_grad()
    def costs(self, scored: Scored, true: Tensor, vocabulary: Vocabulary | None = None) -> Tensor:
        """[layers, images, targets, queries]. Without a vocabulary, the one column is objectness."""
        logits = scored.logits.detach()
        if vocabulary is not None:
            logits = logits.take_along_dim(vocabulary.targets[None, :, None], dim=-1)
        weights = (self.class_weight, self.l1_weight, self.giou_weight)
        return self._costs(logits.mT, scored.boxes.detach(), true, weights, self.alpha)

    def text_losses(
        self,
        scored: Scored,
        pairs: Matches,
        true: Tensor,
        vocabulary: Vocabulary,
        open_logits: Tensor | None = None,
        focal: bool = True,
    ) -> dict[str, Tensor]:
        """For predictions scored against the vocabulary. `open_logits` are OCC's, held to the same pairs."""
        negatives = vocabulary.active[None, :, None].expand_as(scored.logits).clone()
        negatives[pairs.predictions] &= ~vocabulary.spared[pairs.image, pairs.target]
        columns = vocabulary.targets[pairs.image, pairs.target]
        class_loss = self._class_loss(scored.logits, pairs, columns, negatives, focal)
        losses = {"class": class_loss} | self.box_losses(scored.boxes, pairs, true)
        if open_logits is not None:
            open_loss = self._class_loss(open_logits, pairs, columns, negatives, focal)
            losses["class"] = mix_open_loss(class_loss, open_loss, vocabulary.open_weight)
        return losses

    def objectness_losses(self, scored: Scored, pairs: Matches, true: Tensor) -> dict[str, Tensor]:
        """For predictions with a single logit, which should be high for any object."""
        negatives = torch.ones_like(scored.logits, dtype=torch.bool)
        negatives[pairs.predictions] = negatives.new_zeros(())
        class_loss = self._class_loss(scored.logits, pairs, torch.zeros_like(pairs.query), negatives, True)
        return {"class": class_loss} | self.box_losses(scored.boxes, pairs, true)

    def _class_loss(
        self, logits: Tensor, pairs: Matches, columns: Tensor, negatives: Tensor, focal: bool
    ) -> Tensor:
        positives = _positive_loss(logits[(*pairs.predictions, columns)], self.alpha, focal).sum()
        return self.class_weight * (positives + self._negative_sum(logits, negatives, self.alpha, focal))

    def box_losses(self, boxes: Tensor, pairs: Matches, true: Tensor) -> dict[str, Tensor]:
        guessed = boxes[pairs.predictions]
        wanted = true[pairs.image, pairs.target]
        return {
            "l1": self.l1_weight * (guessed - wanted).abs().sum(),
            "giou": self.giou_weight * (1 - generalised_iou(guessed, wanted)).sum(),
        }


def true_boxes(batch: Batch) -> Tensor:
    """[images, most objects, 4], in the form of `Scored.boxes`."""
    return box_convert(batch.boxes / batch.images.sizes.repeat(1, 2)[:, None], "xyxy", "cxcywh")


def generalised_iou(one: Tensor, other: Tensor) -> Tensor:
    """Of centre-and-size boxes [..., 4] that broadcast against each other."""
    overlaps = []
    hulls = []
    for axis in (0, 1):
        mean_side = (one[..., axis + 2] + other[..., axis + 2]) / 2
        half_difference = (one[..., axis + 2] - other[..., axis + 2]).abs() / 2
        apart = torch.maximum((one[..., axis] - other[..., axis]).abs(), half_difference)
        overlaps.append((mean_side - apart).clamp(min=0))
        hulls.append(mean_side + apart)
    overlap = overlaps[0] * overlaps[1]
    hull = (hulls[0] * hulls[1]).clamp(min=TINY_AREA)
    union = (one[..., 2] * one[..., 3] + other[..., 2] * other[..., 3] - overlap).clamp(min=TINY_AREA)
    return overlap / union + union / hull - 1


def _positive_loss(logits: Tensor, alpha: float, focal: bool = True) -> Tensor:
    return F.softplus(-logits) * (alpha * (-logits).sigmoid().square() if focal else 1)


def _negative_loss(logits: Tensor, alpha: float, focal: bool = True) -> Tensor:
    return F.softplus(logits) * ((1 - alpha) * logits.sigmoid().square() if focal else 1)


def _negative_sum(logits: Tensor, counted: Tensor, alpha: float, focal: bool) -> Tensor:
    return (_negative_loss(logits, alpha, focal) * counted).sum()


def _costs(
    logits: Tensor, guessed: Tensor, true: Tensor, weights: tuple[float, float, float], alpha: float
) -> Tensor:
    """[layers, images, targets, queries], from logits that broadcast to that."""
    guessed = guessed[:, :, None]
    true = true[None, :, :, None]
    cost = weights[0] * (_positive_loss(logits, alpha) - _negative_loss(logits, alpha))
    for side in range(4):
        cost = cost + weights[1] * (guessed[..., side] - true[..., side]).abs()
    return cost - weights[2] * generalised_iou(guessed, true)
