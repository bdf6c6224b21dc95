"""The encoder's and decoder's layers. They see lists of tokens, so one compilation serves every size."""

import math

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from ovd_trainer.models.deformable_detr.sampling import sample
from ovd_trainer.recipe import DetrSettings

LEVELS = 4


class DeformableAttention(nn.Module):
    is_fused = False  # once the Triton kernels have proved themselves

    def __init__(self, settings: DetrSettings) -> None:
        super().__init__()
        width = settings.width
        self.heads = settings.heads
        self.points = settings.points
        samples = self.heads * LEVELS * self.points
        self.offsets = nn.Linear(width, 2 * samples)
        self.weights = nn.Linear(width, samples)
        self.values = xavier_linear(width, width)
        self.output = xavier_linear(width, width)
        for parameter in (self.offsets.weight, self.weights.weight, self.weights.bias):
            nn.init.zeros_(parameter)
        # Each head starts looking in its own direction, a step further for each point.
        angles = torch.arange(self.heads) * (2 * math.pi / self.heads)
        directions = F.normalize(torch.stack([angles.cos(), angles.sin()], dim=-1), p=math.inf, dim=-1)
        fan = directions[:, None, None] * torch.arange(1, self.points + 1)[:, None]
        self.offsets.bias = nn.Parameter(fan.repeat(1, LEVELS, 1, 1).flatten())

    def forward(
        self, queries: Tensor, centres: Tensor, steps: Tensor, memory: Tensor, inside: Tensor, levels: Tensor
    ) -> Tensor:
        """Look around `centres`, in units of `steps`. Both broadcast to [images, queries, levels, 2]."""
        values = (self.values(memory) * inside[..., None]).unflatten(-1, (self.heads, -1))
        offsets = self.offsets(queries).unflatten(-1, (self.heads, LEVELS, 2 * self.points))
        # Repeating (x, y) for each point keeps the innermost loop long enough to vectorise.
        centres, steps = (each.repeat(1, 1, 1, self.points)[:, :, None] for each in (centres, steps))
        locations = (centres + offsets.float() * steps).unflatten(-1, (self.points, 2))
        weights = self.weights(queries).unflatten(-1, (self.heads, -1)).softmax(-1, dtype=torch.float32)
        weights = weights.unflatten(-1, (LEVELS, self.points))
        return self.output(sample(values, levels, locations, weights, self.is_fused))


class SelfAttention(nn.Module):
    def __init__(self, settings: DetrSettings) -> None:
        super().__init__()
        width = settings.width
        self.heads = settings.heads
        self.dropout = settings.dropout
        self.queries_and_keys = xavier_linear(width, 2 * width)
        self.values = xavier_linear(width, width)
        self.output = xavier_linear(width, width)

    def forward(self, tokens: Tensor, positions: Tensor) -> Tensor:
        parts = *self.queries_and_keys(tokens + positions).chunk(2, dim=-1), self.values(tokens)
        query, key, value = (part.unflatten(-1, (self.heads, -1)).transpose(1, 2) for part in parts)
        mixed = F.scaled_dot_product_attention(query, key, value, dropout_p=self.dropout * self.training)
        return self.output(mixed.transpose(1, 2).flatten(2))


class EncoderLayer(nn.Module):
    def __init__(self, settings: DetrSettings) -> None:
        super().__init__()
        self.attention = DeformableAttention(settings)
        self.dropout = nn.Dropout(settings.dropout)
        self.mlp = nn.Sequential(
            xavier_linear(settings.width, settings.feed_forward),
            nn.Dropout(settings.dropout),  # it commutes with ReLU, and this order stores one tensor fewer
            nn.ReLU(inplace=True),
            xavier_linear(settings.feed_forward, settings.width),
        )
        self.attention_norm = nn.LayerNorm(settings.width)
        self.mlp_norm = nn.LayerNorm(settings.width)

    def forward(
        self,
        tokens: Tensor,
        positions: Tensor,
        centres: Tensor,
        steps: Tensor,
        inside: Tensor,
        levels: Tensor,
    ) -> Tensor:
        return self.update(tokens, self.attention(tokens + positions, centres, steps, tokens, inside, levels))

    def update(self, tokens: Tensor, attended: Tensor) -> Tensor:
        tokens = self.attention_norm(tokens + self.dropout(attended))
        return self.mlp_norm(tokens + self.dropout(self.mlp(tokens)))


class DecoderLayer(nn.Module):
    """Attention among the queries, then an encoder layer whose values are the memory's."""

    def __init__(self, settings: DetrSettings) -> None:
        super().__init__()
        self.self_attention = SelfAttention(settings)
        self.self_norm = nn.LayerNorm(settings.width)
        self.cross = EncoderLayer(settings)

    def forward(
        self, tokens: Tensor, positions: Tensor, boxes: Tensor, memory: Tensor, inside: Tensor, levels: Tensor
    ) -> Tensor:
        """`boxes` are [images, queries, levels, (x, y, width, height)], as fractions of each padded level."""
        tokens = self.self_norm(tokens + self.cross.dropout(self.self_attention(tokens, positions)))
        attention = self.cross.attention
        centres = boxes[..., :2]
        steps = boxes[..., 2:] / (2 * attention.points)
        return self.cross.update(
            tokens, attention(tokens + positions, centres, steps, memory, inside, levels)
        )


def xavier_linear(inputs: int, outputs: int) -> nn.Linear:
    linear = nn.Linear(inputs, outputs)
    nn.init.xavier_uniform_(linear.weight)
    nn.init.zeros_(linear.bias)
    return linear


def box_head(width: int) -> nn.Sequential:
    """Changes to a box in logit space, zero at first."""
    last = nn.Linear(width, 4)
    nn.init.zeros_(last.weight)
    nn.init.zeros_(last.bias)
    return nn.Sequential(nn.Linear(width, width), nn.ReLU(), nn.Linear(width, width), nn.ReLU(), last)
