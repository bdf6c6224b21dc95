"""The losses of an expert's crop head and describer. Its patch head takes the shared set loss."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional as F
from torchvision.ops import box_convert, box_iou

from ovd_trainer.data.batches import Batch
from ovd_trainer.data.negatives import Vocabulary
from ovd_trainer.models.owl.words import judged_words
from ovd_trainer.models.parts.set_loss import generalised_iou

LEAST_OVERLAP = 0.4  # with an object, for a crop to be trained on it
UNKNOWN = -1.0


def crop_losses(
    before: Tensor, after: Tensor, logits: Tensor, batch: Batch, vocabulary: Vocabulary
) -> dict[str, Tensor]:
    """Sums, for boxes [images, crops, 4] before and after the head moved them.

    A moved box should score its overlap with its object, so that the tightest of several ranks first.
    """
    overlaps, nearest = box_iou(before, batch.boxes).nan_to_num().max(dim=-1)
    on_object = overlaps >= LEAST_OVERLAP
    true = batch.boxes.take_along_dim(nearest[..., None], dim=1)
    fit = generalised_iou(box_convert(after, "xyxy", "cxcywh"), box_convert(true, "xyxy", "cxcywh"))
    own = F.one_hot(vocabulary.targets.gather(1, nearest), logits.shape[-1]).bool() & on_object[..., None]
    spared = vocabulary.spared.take_along_dim(nearest[..., None], dim=1) & on_object[..., None]
    counted = own | (vocabulary.active[:, None] & ~spared)
    wanted = own * fit.detach().clamp(min=0)[..., None]
    errors = F.binary_cross_entropy_with_logits(logits, wanted, reduction="none")
    return {"crop_box": ((1 - fit) * on_object).sum(), "crop_class": (errors * counted).sum()}


def word_targets(batch: Batch, words: Sequence[str]) -> Tensor:
    """[images, most objects, words]: 1 where a word is true of an object, 0 where false, else UNKNOWN."""
    targets = [[[UNKNOWN] * len(words)] * batch.boxes.shape[1] for _ in batch.objects]
    for rows, objects in zip(targets, batch.objects, strict=True):
        for number, item in enumerate(objects):
            judged = judged_words(item)
            rows[number] = [float(judged.get(word, UNKNOWN)) for word in words]
    return torch.tensor(targets, device=batch.boxes.device)


def word_loss(logits: Tensor, targets: Tensor) -> Tensor:
    errors = F.binary_cross_entropy_with_logits(logits, targets.clamp(min=0), reduction="none")
    return (errors * (targets != UNKNOWN)).sum()
