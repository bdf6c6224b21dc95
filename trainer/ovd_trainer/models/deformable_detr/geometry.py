"""Where each of the encoder's tokens lies in its image."""

import math
from collections.abc import Sequence
from itertools import accumulate
from typing import NamedTuple

import torch
from torch import Tensor

from ovd_trainer.data.batches import Images
from ovd_trainer.models.parts.backbones import inside_mask

PRIOR_SIDE = 0.05  # of the image, on the finest level; it doubles with each coarser one
TEMPERATURE = 10_000


class Geometry(NamedTuple):
    levels: Tensor  # int32 [levels, (width, height, first token)]
    inside: Tensor  # bool [images, tokens]: not padding
    priors: Tensor  # [images, tokens, (x, y, width, height)], as fractions of the unpadded image
    filled: Tensor  # [images, levels, (x, y)]: the fraction of each level that is not padding


def locate_tokens(images: Images, shapes: Sequence[Sequence[int]]) -> Geometry:
    """For feature maps of these heights and widths."""
    device = images.sizes.device
    padded_height, padded_width = images.pixels.shape[1:3]
    firsts = accumulate((height * width for height, width in shapes), initial=0)
    rows = [(width, height, first) for (height, width), first in zip(shapes, firsts, strict=False)]
    table = torch.tensor([*rows, (padded_width, padded_height, 0)], dtype=torch.int32)
    levels, padded = table.to(device, non_blocking=True).split([len(rows), 1])
    cells = -(-images.sizes[:, None] * levels[:, :2] // padded[:, :2])  # rounded up
    inside = []
    priors = []
    for level, (height, width) in enumerate(shapes):
        inside.append(inside_mask(cells[:, level], height, width).flatten(1))
        steps = [torch.arange(count, device=device) + 0.5 for count in (width, height)]
        places = torch.stack(torch.meshgrid(*steps, indexing="xy"), dim=-1).flatten(0, 1)
        centres = places / cells[:, level, None]
        priors.append(torch.cat([centres, torch.full_like(centres, PRIOR_SIDE * 2**level)], dim=-1))
    return Geometry(levels, torch.cat(inside, dim=1), torch.cat(priors, dim=1), cells / levels[:, :2])


def sine_encoding(fractions: Tensor, channels: int) -> Tensor:
    """[..., n] to [..., n x channels]: alternating sines and cosines of ever longer wavelength."""
    exponents = torch.arange(0, channels, 2, device=fractions.device) / channels
    angles = fractions[..., None] * (2 * math.pi / TEMPERATURE**exponents)
    return torch.stack([angles.sin(), angles.cos()], dim=-1).flatten(-3)
