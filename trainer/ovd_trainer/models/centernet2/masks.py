"""The class-agnostic mask head, its targets, and pasting its masks into an image."""

import numpy as np
import torch
from hotcoco import mask as coco_masks
from torch import Tensor, nn
from torch.nn import functional as F

from ovd_trainer.data.masks import Rle
from ovd_trainer.models.base import full_precision
from ovd_trainer.models.parts.proposer import small_weights

POOL_SIDE = 14


def mask_head(width: int, convolutions: int) -> nn.Sequential:
    """[regions, width, side, side] to logits [regions, 1, 2 x side, 2 x side]."""
    layers: list[nn.Conv2d | nn.ConvTranspose2d] = [
        nn.Conv2d(width, width, 3, padding=1) for _ in range(convolutions)
    ]
    head = nn.Sequential()
    for layer in [*layers, nn.ConvTranspose2d(width, width, 2, stride=2)]:
        nn.init.kaiming_normal_(layer.weight, mode="fan_out", nonlinearity="relu")
        head.extend([layer, nn.ReLU(inplace=True)])
    small_weights(head.append(nn.Conv2d(width, 1, 1))[-1], 0.001)
    return head


def reframe(masks: Tensor, boxes: Tensor, frames: Tensor, height: int, width: int) -> Tensor:
    """Masks [n, side, side] that fill their boxes, as grids of this size over other boxes, the frames."""
    sizes = (boxes[:, 2:] - boxes[:, :2]).repeat(1, 2)
    left, top, right, bottom = (2 * (frames - boxes[:, :2].repeat(1, 2)) / sizes - 1).T[..., None]
    across, down = ((torch.arange(side, device=masks.device) + 0.5) / side for side in (width, height))
    grid = torch.broadcast_tensors(left.lerp(right, across)[:, None], top.lerp(bottom, down)[:, :, None])
    with full_precision(masks):
        return F.grid_sample(masks[:, None].float(), torch.stack(grid, dim=-1), align_corners=False)[:, 0]


def paste_masks(masks: Tensor, boxes: np.ndarray, size: tuple[int, int]) -> list[Rle]:
    """Run-length masks of an image of this width and height, which holds the boxes (corners)."""
    canvas = np.zeros(size[::-1], np.uint8, order="F")
    pasted = []
    for mask, box in zip(masks, torch.from_numpy(boxes).float(), strict=True):
        frame = torch.cat([box[:2].floor(), box[2:].ceil()])
        left, top, right, bottom = frame.long().tolist()
        window = canvas[top:bottom, left:right]
        if window.size:
            window[:] = (
                reframe(mask[None], box[None], frame[None], bottom - top, right - left)[0].numpy() >= 0.5
            )
        encoded = coco_masks.encode(canvas)
        pasted.append({"size": list(encoded["size"]), "counts": encoded["counts"].decode()})
        window[:] = 0
    return pasted
