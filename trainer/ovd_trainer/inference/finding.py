"""Running a detector on pictures, with boxes brought back to their original pixels."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ovd_trainer.data.batches import Images
from ovd_trainer.data.masks import Rle
from ovd_trainer.models.base import DetectionModel, mixed_precision
from ovd_trainer.models.centernet2.masks import paste_masks
from ovd_trainer.recipe import Recipe


class Found(NamedTuple):
    """One image's detections, best first."""

    boxes: np.ndarray  # float32 [n, (x, y, width, height)], within the original image
    scores: np.ndarray
    queries: np.ndarray
    masks: list[Rle] | None = None

    def take(self, rows: np.ndarray) -> "Found":
        """These rows, without masks."""
        return Found(self.boxes[rows], self.scores[rows], self.queries[rows])


@torch.no_grad()
def find(
    model: DetectionModel,
    images: Images,
    originals: Sequence[tuple[int, int]],
    texts: Tensor,
    recipe: Recipe,
    masks: bool = False,
    limit: int | None = None,
) -> list[Found]:
    """`originals` are the widths and heights before resizing. The model is left in the mode it was in."""
    was_training = model.training
    limit = limit or recipe.test.detections
    with mixed_precision(texts.device, recipe.run):
        detections = model.eval().detect(images.to(texts.device), texts, limit, masks)
    model.train(was_training)
    found = []
    for each, resized, original in zip(detections, images.sizes.tolist(), originals, strict=True):
        corners = (each.boxes.cpu().numpy().reshape(-1, 2, 2) * np.divide(original, resized)).clip(
            0, original
        )
        boxes = np.concatenate([corners[:, 0], corners[:, 1] - corners[:, 0]], axis=1).astype(np.float32)
        pasted = (
            None if each.masks is None else paste_masks(each.masks.cpu(), corners.reshape(-1, 4), original)
        )
        found.append(Found(boxes, each.scores.float().cpu().numpy(), each.queries.cpu().numpy(), pasted))
    return found
