"""Small pictures of boxes, for the heads that look at pixels."""

import torch
from torch import Tensor
from torch.nn import functional as F

from ovd_trainer.data.batches import Images
from ovd_trainer.models.base import full_precision
from ovd_trainer.models.parts.boxes import centres_and_sizes

SHRINK = 2  # crops are sampled from a copy of half the size, which averages what lies between the samples


def crop_source(images: Images) -> Tensor:
    """float32 [images, 3, height, width], from -2 to 2, and 0 in the padding."""
    # Sums of neighbouring rows and then columns are several times faster than torch's pooling.
    rows = images.pixels[:, 0::2].short().add_(images.pixels[:, 1::2]).permute(0, 3, 1, 2)
    small = rows[..., 0::2].contiguous().add_(rows[..., 1::2]).float().div_(256).sub_(2)
    _, _, height, width = small.shape
    ends = images.sizes // SHRINK
    across = torch.arange(width, device=small.device) < ends[:, :1]
    down = torch.arange(height, device=small.device) < ends[:, 1:]
    return small.mul_((down[:, None, :, None] & across[:, None, None, :]).float())


def crop(source: Tensor, boxes: Tensor, side: int, context: float = 1.0) -> Tensor:
    """[images x boxes, 3, side, side] for boxes [images, boxes, 4], each enlarged `context` times."""
    centres, sizes = centres_and_sizes(boxes)
    steps = ((torch.arange(side, device=boxes.device) + 0.5) / side - 0.5) * context
    offsets = torch.stack(torch.meshgrid(steps, steps, indexing="xy"), dim=-1)
    halves = boxes.new_tensor([source.shape[3], source.shape[2]]) * SHRINK / 2
    points = (centres / halves - 1)[:, :, None, None] + (sizes / halves)[:, :, None, None] * offsets
    with full_precision(source):
        sampled = F.grid_sample(source, points.flatten(1, 2), align_corners=False)
    return sampled.permute(0, 2, 3, 1).reshape(-1, side, side, 3).permute(0, 3, 1, 2)


def shake(boxes: Tensor, spread: Tensor | float) -> Tensor:
    """Each side moved at random, by about this share of the box."""
    _, sizes = centres_and_sizes(boxes)
    moves = torch.randn_like(boxes).clamp(-2, 2) * spread
    return boxes + moves * torch.cat([sizes, sizes], dim=-1)
