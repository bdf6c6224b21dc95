"""Box arithmetic, sampling and pooling. Boxes are float32 corners in pixels."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor
from torchvision.ops import box_area, nms, roi_align

from ovd_trainer.models.base import full_precision

MAX_GROWTH = math.log(1000 / 16)
POOLED_LEVELS = (3, 4, 5)  # a level's stride is 2 to its power
DeltaWeights = tuple[float, float]  # for the centre, and for the size


def centres_and_sizes(boxes: Tensor) -> tuple[Tensor, Tensor]:
    return (boxes[..., :2] + boxes[..., 2:]) / 2, boxes[..., 2:] - boxes[..., :2]


def encode(boxes: Tensor, references: Tensor, weights: DeltaWeights = (1, 1)) -> Tensor:
    centres, sizes = centres_and_sizes(boxes)
    origins, units = centres_and_sizes(references)
    return torch.cat([weights[0] * (centres - origins) / units, weights[1] * (sizes / units).log()], dim=-1)


def decode(deltas: Tensor, references: Tensor, weights: DeltaWeights = (1, 1)) -> Tensor:
    origins, units = centres_and_sizes(references)
    centres = origins + deltas[..., :2] / weights[0] * units
    halves = (deltas[..., 2:] / weights[1]).clamp(max=MAX_GROWTH).exp() * units / 2
    return torch.cat([centres - halves, centres + halves], dim=-1)


def around(points: Tensor | float, distances: Tensor) -> Tensor:
    """The boxes whose sides lie at these distances [n, (left, top, right, bottom)]."""
    return torch.cat([points - distances[:, :2], points + distances[:, 2:]], dim=1)


def clip(boxes: Tensor, size: Tensor) -> Tensor:
    """To an image of this (width, height). What is not a number becomes 0, since pooling indexes by it."""
    return boxes.nan_to_num().clamp(min=0).minimum(size.repeat(2))


def nms_in_groups(boxes: Tensor, scores: Tensor, groups: Tensor, overlap: float) -> Tensor:
    """As `batched_nms`, whose loop over the groups cannot be exported. The boxes have been clipped."""
    return nms(boxes + groups[:, None] * (boxes.max() + 1), scores, overlap)


def split_and_clip(boxes: Tensor, like: Sequence[Tensor], sizes: Tensor) -> list[Tensor]:
    """Into each image's own, which are as many as it has in `like`."""
    return list(map(clip, boxes.split(list(map(len, like))), sizes))


def has_area(boxes: Tensor) -> Tensor:
    return (boxes[..., 2:] > boxes[..., :2]).all(dim=-1)


def cell_centres(height: int, width: int, stride: int, device: torch.device) -> Tensor:
    """[cells, (x, y)], row by row."""
    cells = torch.arange(height * width, device=device)
    return (torch.stack([cells % width, cells // width], dim=-1) + 0.5) * stride


def sample(positive: Tensor, negative: Tensor, count: int, positive_share: float) -> tuple[Tensor, Tensor]:
    """Random rows of each kind: `count` in all if there are that many, with at most that share positive."""

    def draw(eligible: Tensor, most: int) -> Tensor:
        rows = eligible.nonzero()[:, 0]
        return rows[torch.randperm(len(rows), device=rows.device)[:most]]

    positives = draw(positive, max(1, int(count * positive_share)))
    return positives, draw(negative, count - len(positives))


def with_image_numbers(boxes: Sequence[Tensor]) -> Tensor:
    """Each image's boxes as one table [regions, (image, corners)]."""
    return torch.cat([torch.nn.functional.pad(each, (1, 0), value=image) for image, each in enumerate(boxes)])


def pool(features: Tensor, table: Tensor, stride: int, side: int) -> Tensor:
    """Aligned RoIAlign, always in float32."""
    with full_precision(features):
        return roi_align(features.float(), table, side, 1 / stride, aligned=True)


def pool_pyramid(maps: Sequence[Tensor], table: Tensor, side: int, fourth_level_side: float = 224) -> Tensor:
    """Each region from the level that suits its size."""
    levels = 4 + (box_area(table[:, 1:]).sqrt() / fourth_level_side).log2().floor()
    levels = levels.clamp(POOLED_LEVELS[0], POOLED_LEVELS[-1])
    rows = [(levels == level).nonzero()[:, 0] for level in POOLED_LEVELS]
    pooled = [
        pool(each, table[own], 2**level, side)
        for each, own, level in zip(maps, rows, POOLED_LEVELS, strict=False)
    ]
    return torch.cat(pooled).index_select(0, torch.cat(rows).argsort())
