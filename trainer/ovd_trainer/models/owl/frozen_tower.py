"""The layers of a frozen image tower in int8, for processors."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from ovd_corpus.cpu_layers import head_by_head, plain_attention
from ovd_corpus.hardware import choose_dtype
from ovd_corpus.int8 import BLOCK, Int8Linear, Quantiser, has_int8

QUICK_GELU = 1.702  # x * sigmoid(1.702 * x) is silu(1.702 * x) / 1.702, and the factors go into the weights


class FrozenTower:
    """A copy, so that the model's own weights stay as they were stored."""

    @staticmethod
    def suits(device: torch.device, precision: str, config: Any) -> bool:
        fits = (
            config.hidden_act == "quick_gelu" and not (config.hidden_size | config.intermediate_size) % BLOCK
        )
        return precision == "auto" and has_int8(device) and fits

    def __init__(self, layers: Iterable[Any]) -> None:
        self.dtype = choose_dtype(torch.device("cpu"))
        with torch.autocast("cpu", enabled=False):
            self.layers = [_Layer(layer, self.dtype) for layer in layers]

    def __call__(self, tokens: Tensor) -> Tensor:
        with torch.autocast("cpu", enabled=False):
            tokens = tokens.to(self.dtype)
            for layer in self.layers:
                tokens = layer(tokens)
        return tokens


class _Layer:
    def __init__(self, layer: Any, dtype: torch.dtype) -> None:
        attention = layer.self_attn
        projections = (attention.q_proj, attention.k_proj, attention.v_proj)
        self.heads = attention.num_heads
        self.scale = attention.scale
        self.norms = [
            (norm.weight.to(dtype), norm.bias.to(dtype), norm.eps)
            for norm in (layer.layer_norm1, layer.layer_norm2)
        ]
        self.project = _int8(
            torch.cat([each.weight for each in projections]),
            torch.cat([each.bias for each in projections]),
            dtype,
        )
        self.mix = _int8(attention.out_proj.weight, attention.out_proj.bias, dtype)
        self.widen = _int8(layer.mlp.fc1.weight * QUICK_GELU, layer.mlp.fc1.bias * QUICK_GELU, dtype)
        self.narrow = _int8(layer.mlp.fc2.weight / QUICK_GELU, layer.mlp.fc2.bias, dtype)

    def __call__(self, tokens: Tensor) -> Tensor:
        width = tokens.shape[-1:]
        projected = self.project(F.layer_norm(tokens, width, *self.norms[0]))
        queries, keys, values = projected.unflatten(-1, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        attended, _ = head_by_head(plain_attention, None, queries, keys, values, None, scaling=self.scale)
        tokens = self.mix(attended.flatten(2)).add_(tokens)
        hidden = F.silu(self.widen(F.layer_norm(tokens, width, *self.norms[1])), inplace=True)
        return self.narrow(hidden).add_(tokens)


def _int8(weight: Tensor, bias: Tensor, dtype: torch.dtype) -> Int8Linear:
    linear = nn.Linear(weight.shape[1], len(weight), device="meta")
    linear.weight = nn.Parameter(weight, requires_grad=False)
    linear.bias = nn.Parameter(bias.to(dtype), requires_grad=False)
    return Int8Linear(linear, Quantiser())
