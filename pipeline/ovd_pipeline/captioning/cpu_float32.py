"""Faster forms of a model's layers for float32 on a CPU. They change results only by rounding."""

import math

import torch
from torch import nn
from transformers.activations import GELUTanh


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


def tune_for_cpu(model: nn.Module) -> None:
    for parent in list(model.modules()):
        for name, child in parent.named_children():
            if isinstance(child, GELUTanh):
                setattr(parent, name, SigmoidGelu())
            elif isinstance(child, nn.Linear) and can_pack(child):
                setattr(parent, name, PackedLinear(child))
