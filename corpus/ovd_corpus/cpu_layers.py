"""Faster forms of a model's layers on a CPU. They change results by no more than rounding does."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import nn
from transformers import AttentionInterface
from transformers.activations import GELUTanh

HEAD_BY_HEAD = "ovdkit_head_by_head"
ROUGH = "ovdkit_rough"
BITS_OF_ONE = 0x3F80  # of bfloat16
BITS_PER_E = 128 / math.log(2)  # how much those bits grow when a value is multiplied by e
MAX_SCORE = 70  # so that sums stay finite. The default captioner reaches 45


def plain_attention(
    queries: torch.Tensor,
    keys: torch.Tensor,
    values: torch.Tensor,
    mask: torch.Tensor | None,
    *,
    scale: float,
) -> torch.Tensor:
    """Twice as fast as torch's fused form. It rounds the scores to bfloat16, so they must be modest."""
    scores = (queries * scale) @ keys.mT
    return torch.softmax(scores if mask is None else scores.add_(mask), -1, out=scores) @ values


def rough_attention(
    queries: torch.Tensor,
    keys: torch.Tensor,
    values: torch.Tensor,
    mask: torch.Tensor | None,
    *,
    scale: float,
) -> torch.Tensor:
    """Attention with Schraudolph's exponential: a scaled score, read as a bfloat16's bits, is e to its power.

    That is within 3%, about what rounding the scores costs, and takes half the time of a softmax.
    """
    scores = (queries * (scale * BITS_PER_E)) @ keys.mT
    if mask is not None:
        scores.add_(mask, alpha=BITS_PER_E)
    scores.clamp_(-MAX_SCORE * BITS_PER_E, MAX_SCORE * BITS_PER_E)
    weights = scores.to(torch.int16).add_(BITS_OF_ONE).view(torch.bfloat16)
    return (weights @ values).div_(weights.sum(dim=-1, keepdim=True))


def head_by_head(
    attend: Callable[..., torch.Tensor],
    _module: Any,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    mask: torch.Tensor | None,
    **options: Any,
) -> tuple[torch.Tensor, None]:
    """A vision tower's attention, with one head's scores in the cache at a time."""
    heads = zip(*(each.flatten(0, 1).contiguous() for each in (query, key, value)), strict=True)
    mixed = torch.stack([attend(q, k, v, mask, scale=options["scaling"]) for q, k, v in heads], dim=1)
    return mixed.unflatten(1, query.shape[:2]).transpose(0, 1), None


AttentionInterface.register(HEAD_BY_HEAD, partial(head_by_head, plain_attention))
AttentionInterface.register(ROUGH, partial(head_by_head, rough_attention))


class SigmoidGelu(nn.Module):
    """GELU's tanh approximation, through the sigmoid that equals it and is quicker than torch's tanh."""

    def forward(self, inputs: torch.Tensor) -> torch.Tensor:
        slope = math.sqrt(8 / math.pi)
        for block in inputs.flatten(0, -2).split(16):  # in place, a cache's worth at a time
            block.mul_(block.square().mul_(0.044715 * slope).add_(slope).mul_(block).sigmoid_())
        return inputs


class PackedLinear(nn.Module):
    """A float32 product with weights stored as float16, packed once for FBGEMM.

    Decoding is limited by reading the weights at every step, and this halves what is read.
    """

    def __init__(self, linear: nn.Linear) -> None:
        super().__init__()
        bias = None if linear.bias is None else linear.bias.detach()
        self.packed = torch.ops.quantized.linear_prepack_fp16(linear.weight.detach(), bias)

    def forward(self, inputs: torch.Tensor) -> torch.Tensor:
        return torch.ops.quantized.linear_dynamic_fp16(inputs, self.packed)


def can_pack(linear: nn.Linear) -> bool:
    """Only weights that float16 holds to float32's own precision, as it does those published in bfloat16."""
    weight = linear.weight.detach()
    has_kernel = torch.backends.quantized.engine in ("x86", "fbgemm")
    return has_kernel and bool(weight.half().float().sub_(weight).abs_().max() < 1e-7)


def tune_for_cpu(model: Any) -> None:
    """In bfloat16, GELU's exact form is the quick one, and is within rounding of the approximation."""
    is_float32 = model.dtype == torch.float32
    if not is_float32:
        model.config.vision_config._attn_implementation = HEAD_BY_HEAD
    for name, layer in list(model.named_modules()):
        if isinstance(layer, GELUTanh):
            model.set_submodule(name, SigmoidGelu() if is_float32 else nn.GELU())
        elif is_float32 and isinstance(layer, nn.Linear) and can_pack(layer):
            model.set_submodule(name, PackedLinear(layer))
