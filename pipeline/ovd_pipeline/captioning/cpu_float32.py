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


def tune_for_cpu(model: nn.Module) -> None:
    for parent in list(model.modules()):
        for name, child in parent.named_children():
            if isinstance(child, GELUTanh):
                setattr(parent, name, SigmoidGelu())
            elif isinstance(child, nn.Linear):  # products are quicker when the weight needs no transposing
                child.weight.data = child.weight.data.T.contiguous().T
