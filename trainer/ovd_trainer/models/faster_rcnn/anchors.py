"""Faster R-CNN's region proposal network, on one feature map."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torchvision.ops import box_iou

from ovd_trainer.data.batches import Batch
from ovd_trainer.data.negatives import Vocabulary
from ovd_trainer.models.base import Proposals, full_precision
from ovd_trainer.models.parts.boxes import cell_centres, decode, encode, sample
from ovd_trainer.models.parts.open_corpus import Goat
from ovd_trainer.models.parts.proposer import Dense, Proposer, by_cell, small_weights
from ovd_trainer.recipe import FasterRcnnSettings

STRIDE = 16
RATIOS = (0.5, 1.0, 2.0)  # height over width
BACKGROUND_IOU = 0.3
OBJECT_IOU = 0.7


class AnchorProposer(Proposer):
    shapes: Tensor

    def __init__(self, settings: FasterRcnnSettings, width: int, goat: Goat | None) -> None:
        super().__init__()
        halves = (
            torch.tensor([(size / r**0.5, size * r**0.5) for size in settings.anchor_sizes for r in RATIOS])
            / 2
        )
        self.register_buffer("shapes", torch.cat([-halves, halves], dim=1), persistent=False)
        self.hidden = nn.Conv2d(width, width, 3, padding=1)
        self.outputs = nn.Linear(width, 5 * len(halves))  # each anchor's logit and deltas
        small_weights(self)
        self.samples = settings.anchor_samples
        self.goat = goat

    def forward(self, maps: Sequence[Tensor], queries: Tensor | None = None) -> Dense:
        (features,) = maps
        hidden = by_cell(self.hidden(features).relu_())
        with full_precision(hidden):
            outputs = self.outputs(hidden.float()).unflatten(-1, (-1, 5))
        logits = outputs[..., 0] if self.goat is None else outputs[..., 0] + self.goat(hidden, queries)
        centres = cell_centres(features.shape[2], features.shape[3], STRIDE, features.device)
        anchors = (centres.repeat(1, 2)[:, None] + self.shapes).flatten(0, 1)
        origins = (centres - STRIDE / 2).repeat_interleave(len(self.shapes), dim=0)
        return Dense(logits.flatten(1), outputs[..., 1:].flatten(1, 2), anchors, origins, [len(anchors)])

    def losses(self, dense: Dense, batch: Batch, vocabulary: Vocabulary) -> dict[str, Tensor]:
        objectness = []
        boxes = []
        for image, inside in enumerate(dense.inside(batch.images.sizes)):
            truth = batch.boxes[image]
            logits = dense.logits[image]
            objects, positive, negative = label_anchors(dense.places, inside, truth)
            positives, negatives = sample(positive, negative, self.samples, 0.5)
            objectness.append(F.softplus(-logits[positives]).sum() + F.softplus(logits[negatives]).sum())
            wanted = encode(truth[objects[positives]], dense.places[positives])
            boxes.append((dense.offsets[image, positives] - wanted).abs().sum())
        total = self.samples * vocabulary.step_images
        return {
            "proposal_class": torch.stack(objectness).sum() / total,
            "proposal_l1": torch.stack(boxes).sum() / total,
        }

    def decode(self, logits: Tensor, offsets: Tensor, places: Tensor) -> Proposals:
        return Proposals(decode(offsets, places), logits.sigmoid())


def label_anchors(anchors: Tensor, inside: Tensor, truth: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Each anchor's nearest object, whether it is positive, and whether negative."""
    overlaps = box_iou(truth, anchors) * inside
    best, objects = overlaps.max(dim=0)
    is_an_objects_best = ((overlaps == overlaps.amax(dim=1, keepdim=True)) & (overlaps > 0)).any(dim=0)
    positive = (best >= OBJECT_IOU) | is_an_objects_best
    return objects, positive, (best < BACKGROUND_IOU) & ~positive & inside
