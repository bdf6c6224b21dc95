"""The losses of an expert's heads. They are sums, which the caller divides by the number of objects."""

import math
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F
from torchvision.ops import box_convert, box_iou

from ovd_trainer.data.batches import Batch
from ovd_trainer.data.negatives import Vocabulary
from ovd_trainer.models.owl.expert import Looked
from ovd_trainer.models.owl.words import judged_words
from ovd_trainer.models.parts.matching import Matches, match
from ovd_trainer.models.parts.open_corpus import mix_open_loss
from ovd_trainer.models.parts.set_loss import Scored, SetLoss, generalised_iou, true_boxes
from ovd_trainer.models.text import Word

SET_LOSS = SetLoss(class_weight=2, l1_weight=5, giou_weight=2, alpha=0.3)
CLASS_WEIGHT = 4.0
REPEAT_WEIGHT = 0.3
CROP_BOX_WEIGHT = 3.0
UNSAID_WEIGHT = 0.5
LEAST_OVERLAP = 0.5  # with an object, for a crop to be trained on it


def match_patches(
    logits: Tensor, boxes: Tensor, inside: Tensor, batch: Batch, vocabulary: Vocabulary
) -> Matches:
    """A patch for each object."""
    costs = SET_LOSS.costs(Scored(logits[None], _fractions(boxes, batch)), true_boxes(batch), vocabulary)
    return match([costs.masked_fill(~inside[:, None], math.inf)], batch.counts)[0]


def patch_losses(
    logits: Sequence[Tensor], boxes: Tensor, pairs: Matches, nms: float, batch: Batch, vocabulary: Vocabulary
) -> dict[str, Tensor]:
    """`logits` are against the vocabulary's texts, and then against OCC's if there are any.

    A repeat, a second box on an object, will be suppressed. So it may have any score, and learns to fit too.
    """
    overlaps, nearest = _nearest_objects(boxes, batch)
    nearest[pairs.image, pairs.query] = pairs.target
    is_matched = torch.zeros_like(nearest, dtype=torch.bool)
    is_matched[pairs.image, pairs.query] = is_matched.new_ones(())
    is_repeat = (overlaps >= nms) & ~is_matched
    fit = _fit(boxes, nearest, batch)
    own, negative = _columns(nearest, is_matched | is_repeat, vocabulary)
    wanted = own * fit.detach().clamp(min=0).sqrt()[..., None]
    counted = negative | (own & is_matched[..., None])
    class_loss, *open_loss = (_graded_loss(each, wanted, counted) for each in logits)
    return {
        "class": mix_open_loss(class_loss, open_loss[0], vocabulary.open_weight) if open_loss else class_loss,
        "repeats": REPEAT_WEIGHT * ((1 - fit) * is_repeat).sum(),
    } | SET_LOSS.box_losses(_fractions(boxes, batch), pairs, true_boxes(batch))


def crop_losses(
    before: Tensor, looked: Looked, logits: Tensor, batch: Batch, vocabulary: Vocabulary
) -> dict[str, Tensor]:
    """For boxes [images, crops, 4], and what the head made of them."""
    overlaps, nearest = _nearest_objects(before, batch)
    on_object = overlaps >= LEAST_OVERLAP
    fit = _fit(looked.boxes, nearest, batch)
    own, negative = _columns(nearest, on_object, vocabulary)
    return {
        "crop_class": _graded_loss(logits, own * fit.detach().clamp(min=0)[..., None], own | negative),
        "crop_box": CROP_BOX_WEIGHT * ((1 - fit) * on_object).sum(),
    }


def word_loss(logits: Tensor, batch: Batch, words: Sequence[Word]) -> Tensor:
    """For logits [images, most objects, words].

    A captioner rules few words out, but the others that it did not choose are most often false as well.
    """
    wanted = np.zeros(logits.shape, np.float32)
    weights = np.zeros_like(wanted)
    for image, objects in enumerate(batch.objects):
        for number, item in enumerate(objects):
            if verdicts := judged_words(item):
                unsaid = UNSAID_WEIGHT if any(verdicts.values()) else 0
                wanted[image, number] = [verdicts.get(word.text, False) for word in words]
                weights[image, number] = [1 if word.text in verdicts else unsaid for word in words]
    targets, counted = (torch.from_numpy(each).to(logits.device) for each in (wanted, weights))
    return F.binary_cross_entropy_with_logits(logits, targets, counted, reduction="sum")


def _graded_loss(logits: Tensor, wanted: Tensor, counted: Tensor) -> Tensor:
    """The quality focal loss (Li et al. 2020), which asks a better box for a higher score."""
    errors = F.binary_cross_entropy_with_logits(logits, wanted, reduction="none")
    return CLASS_WEIGHT * (errors * (logits.sigmoid() - wanted).square() * counted).sum()


def _fractions(boxes: Tensor, batch: Batch) -> Tensor:
    """In the form of `Scored.boxes`."""
    return box_convert(boxes / batch.images.sizes.repeat(1, 2)[:, None], "xyxy", "cxcywh")[None]


def _nearest_objects(boxes: Tensor, batch: Batch) -> tuple[Tensor, Tensor]:
    """Each box's greatest overlap with an object of its image, and that object's number."""
    overlaps, nearest = box_iou(boxes.detach(), batch.boxes).nan_to_num().max(dim=-1)
    return overlaps, nearest


def _fit(boxes: Tensor, objects: Tensor, batch: Batch) -> Tensor:
    true = batch.boxes.take_along_dim(objects[..., None], dim=1)
    return generalised_iou(box_convert(boxes, "xyxy", "cxcywh"), box_convert(true, "xyxy", "cxcywh"))


def _columns(objects: Tensor, on_object: Tensor, vocabulary: Vocabulary) -> tuple[Tensor, Tensor]:
    """bool [images, boxes, columns]: the text of the object that a box is on, and the false texts."""
    own = F.one_hot(vocabulary.targets.gather(1, objects), len(vocabulary.classes)).bool()
    spared = vocabulary.spared.take_along_dim(objects[..., None], dim=1)
    on_object = on_object[..., None]
    return own & on_object, vocabulary.active[:, None] & ~((own | spared) & on_object)
