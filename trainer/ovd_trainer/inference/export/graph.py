"""What is traced for ONNX: the model's own pass, and then `Rule` in tensors."""

import torch
from torch import Tensor, nn
from torchvision.ops import box_iou

from ovd_trainer.calibration import Calibration
from ovd_trainer.data.batches import Images
from ovd_trainer.inference.export.free_sizes import KeepingSizesFree
from ovd_trainer.inference.rule import LEAST_SIDE, rival_groups
from ovd_trainer.inference.search import Search

# Each round settles one more link of a chain in which every box overlaps the next. Real ones have a few.
SUPPRESSION_ROUNDS = 16


def query_rows(search: Search, calibration: Calibration) -> Tensor:
    """float32 [queries, width]: what the model takes, then the threshold and the trained class's number."""
    numbers = {name: number for number, name in enumerate(calibration.labels())}
    classes = torch.tensor([numbers.get(name or "", len(numbers)) for name in search.rule.classes])
    thresholds = torch.from_numpy(search.rule.thresholds)
    return torch.column_stack([search.texts.float().cpu(), thresholds, classes])


class Graph(nn.Module):
    membership: Tensor  # [trained classes and one for any other query, groups]
    sharing: Tensor  # [2, pairs]

    def __init__(self, search: Search, calibration: Calibration) -> None:
        super().__init__()
        self.model = search.model
        self.limit = search.recipe.test.detections
        self.overlap = calibration.overlap
        classes = [*calibration.labels(), None]
        membership, sharing = map(torch.from_numpy, rival_groups(classes, calibration, search.rule.one_label))
        # A runtime may refuse empty constants, so there is a group of nothing and a pair of no class.
        pairs = torch.stack([sharing // len(classes), sharing % len(classes)])
        self.register_buffer("membership", nn.functional.pad(membership.float(), (0, 1)))
        self.register_buffer("sharing", nn.functional.pad(pairs, (0, 1), value=-1))

    def forward(
        self, resized: Tensor, blocks: Tensor, size: Tensor, original_size: Tensor, queries: Tensor
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Corners in the original's pixels, scores and rows of `queries`, best first.

        `blocks` is the padded image, with each side split in two: a count, and `PAD_MULTIPLE`.
        That tells the exporter what the sides are multiples of.
        """
        images = Images(blocks.flatten(3, 4).flatten(1, 2), size[None])
        with KeepingSizesFree():
            boxes, scores, labels, _ = self.model.detect_one(resized, images, queries[:, :-2], self.limit)
        ends = original_size.float().repeat(2)
        boxes = (boxes * ends / size.repeat(2)).clamp(min=0).minimum(ends)
        has_area = (boxes[:, 2:] - boxes[:, :2]).amin(dim=1) >= LEAST_SIDE
        is_candidate = has_area & (scores >= queries[:, -2].min())
        kept = self._without_rivals(boxes, queries[labels, -1].long(), is_candidate)
        kept = kept[scores[kept] >= queries[labels[kept], -2]]
        return boxes[kept], scores[kept], labels[kept]

    def _without_rivals(self, boxes: Tensor, classes: Tensor, is_candidate: Tensor) -> Tensor:
        """The rows of the candidates that lose to no better one."""
        rows = is_candidate.nonzero()[:, 0]
        boxes = boxes[rows]
        classes = classes[rows]
        members = self.membership[classes]
        first, second = ((classes[:, None] == side).float() for side in self.sharing)
        are_rivals = (members @ members.T > 0) & (first @ second.T == 0)
        beats = (are_rivals & (box_iou(boxes, boxes) > self.overlap) & (rows[:, None] < rows)).float()
        kept = torch.ones_like(boxes[:, :1])
        for _ in range(SUPPRESSION_ROUNDS):
            kept = ((kept * beats).sum(dim=0)[:, None] == 0).float()
        return rows[kept[:, 0] > 0]
