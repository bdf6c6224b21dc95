"""Swin Transformer. It gives the features of transformers' `SwinBackbone` from the same weights.

Padding, shifting and cutting into windows are one gather by a table of token numbers. A block therefore
sees only a list of tokens, and one compilation serves every image size.
"""

import re
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F

PATCH = 4
WINDOW = 7
HEAD_WIDTH = 32
AREA = WINDOW * WINDOW
MASKED = -100.0


class Windows(NamedTuple):
    tokens: Tensor  # [windows x AREA]: the token in each slot; one past the last means padding
    slots: Tensor  # [tokens]: the inverse
    regions: Tensor | None  # [windows, AREA]: after a shift, only slots of one region see one another


def cut_windows(height: int, width: int, shift: int, device: torch.device) -> Windows:
    def partition(grid: Tensor) -> Tensor:
        return grid.unflatten(1, (-1, WINDOW)).unflatten(0, (-1, WINDOW)).transpose(1, 2).reshape(-1, AREA)

    count = height * width
    grid = torch.arange(count, device=device).view(height, width)
    # As padding with `value=count`, which an exported graph would keep as a constant.
    grid = F.pad(grid - count, (0, -width % WINDOW, 0, -height % WINDOW)) + count
    tokens = partition(grid.roll((-shift, -shift), (0, 1))).flatten()
    numbers = torch.arange(tokens.shape[0], device=device)  # `len` would fix the size in an exported graph
    slots = tokens.new_empty(count + 1).scatter_(0, tokens, numbers)[:count]
    if not shift:
        return Windows(tokens, slots, None)
    rows, columns = (torch.arange(side, device=device) >= side - shift for side in grid.shape)
    return Windows(tokens, slots, partition(2 * rows[:, None] + columns))


class Block(nn.Module):
    bias_rows: Tensor

    def __init__(self, width: int) -> None:
        super().__init__()
        self.heads = width // HEAD_WIDTH
        self.attention_norm = nn.LayerNorm(width)
        self.mlp_norm = nn.LayerNorm(width)
        self.qkv = nn.Linear(width, 3 * width)
        self.output = nn.Linear(width, width)
        self.mlp = nn.Sequential(nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width))
        self.bias_table = nn.Parameter(torch.zeros((2 * WINDOW - 1) ** 2, self.heads))
        cells = torch.cartesian_prod(torch.arange(WINDOW), torch.arange(WINDOW))
        rows, columns = (cells[:, None] - cells + WINDOW - 1).unbind(-1)
        self.register_buffer("bias_rows", (rows * (2 * WINDOW - 1) + columns).flatten(), persistent=False)

    def forward(self, tokens: Tensor, windows: Windows, kept: Tensor) -> Tensor:
        """`kept` [2, images, 1, 1] scales the two branches, for stochastic depth."""
        tokens = torch.addcmul(tokens, self._attend(self.attention_norm(tokens), windows), kept[0])
        return torch.addcmul(tokens, self.mlp(self.mlp_norm(tokens)), kept[1])

    def _attend(self, tokens: Tensor, windows: Windows) -> Tensor:
        images, _, width = tokens.shape
        slots = F.pad(tokens, (0, 0, 0, 1)).index_select(1, windows.tokens)
        qkv = self.qkv(slots).view(images, -1, AREA, 3, self.heads, HEAD_WIDTH)
        query, key, value = (part.transpose(2, 3) for part in qkv.unbind(3))
        bias = self.bias_table.index_select(0, self.bias_rows).T.reshape(self.heads, AREA, AREA)
        scores = torch.add(bias, query @ key.mT, alpha=HEAD_WIDTH**-0.5)
        if windows.regions is not None:
            scores = scores + MASKED * (
                windows.regions[:, None, :, None] != windows.regions[:, None, None, :]
            )
        mixed = (scores.softmax(-1).to(value.dtype) @ value).transpose(2, 3).reshape(images, -1, width)
        return self.output(mixed.index_select(1, windows.slots))


class Stage(nn.Module):
    """Blocks at one resolution. All stages but the first begin by merging each 2 x 2 tokens."""

    def __init__(self, width: int, drop_rates: Sequence[float], merges: bool) -> None:
        super().__init__()
        self.drop_rates = drop_rates
        self.merge = None
        if merges:
            self.merge = nn.Sequential(nn.LayerNorm(2 * width), nn.Linear(2 * width, width, bias=False))
        self.blocks = nn.ModuleList(Block(width) for _ in drop_rates)

    def forward(self, grid: Tensor) -> Tensor:
        """Both grids are [images, height, width, channels]."""
        if self.merge is not None:
            quads = grid.unflatten(2, (-1, 2)).unflatten(1, (-1, 2)).permute(0, 1, 3, 4, 2, 5)
            grid = self.merge(quads.flatten(3)).float()
        images, height, width, _ = grid.shape
        cuts = [cut_windows(height, width, shift, grid.device) for shift in (0, WINDOW // 2)]
        tokens = grid.flatten(1, 2)
        for number, (block, rate) in enumerate(zip(self.blocks, self.drop_rates, strict=True)):
            kept = F.dropout(tokens.new_ones(2, images, 1, 1), rate, self.training)
            tokens = block(tokens, cuts[number % 2], kept)
        return tokens.unflatten(1, (height, width))


class Swin(nn.Module):
    def __init__(self, width: int, depths: Sequence[int], drop_path: float) -> None:
        super().__init__()
        self.patches = nn.Conv2d(3, width, PATCH, PATCH)
        self.patch_norm = nn.LayerNorm(width)
        rates = torch.linspace(0, drop_path, sum(depths), device="cpu").split(list(depths))
        self.stages = nn.ModuleList(Stage(width << n, each.tolist(), n > 0) for n, each in enumerate(rates))
        self.output_norms = nn.ModuleList(nn.LayerNorm(width << n) for n in range(1, len(depths)))

    def forward(self, pixels: Tensor) -> list[Tensor]:
        """The maps of all stages but the first. The sides of the pixels are multiples of 32."""
        grid = self.stages[0](self.patch_norm(self.patches(pixels).permute(0, 2, 3, 1)).float())
        maps = []
        for number, norm in enumerate(self.output_norms, 1):
            grid = self.stages[number](grid)
            maps.append(norm(grid).permute(0, 3, 1, 2))
        return maps


_RENAMES = {
    "swin.embeddings.patch_embeddings.projection": "patches",
    "swin.embeddings.norm": "patch_norm",
    "swin.encoder.layers": "stages",
    "layernorm_before": "attention_norm",
    "layernorm_after": "mlp_norm",
    "attention.self.relative_position_bias_table": "bias_table",
    "attention.self.query": "qkv",
    "attention.output.dense": "output",
    "intermediate.dense": "mlp.0",
    "output.dense": "mlp.2",
    "downsample.norm": "merge.0",
    "downsample.reduction": "merge.1",
}


def rename_weights(published: dict[str, Tensor]) -> dict[str, Tensor]:
    """The weights of one of Microsoft's Swin classifiers, as `Swin` names and groups them."""
    weights = {}
    for key, value in published.items():
        if re.search(r"^classifier|^swin\.layernorm|position_index|\.key\.|\.value\.", key):
            continue
        if ".query." in key:
            value = torch.cat([published[key.replace("query", part)] for part in ("query", "key", "value")])
        for old, new in _RENAMES.items():
            key = key.replace(old, new)
        weights[re.sub(r"\d(?=\.merge)", lambda stage: str(int(stage[0]) + 1), key)] = value
    return weights
