"""Linear layers in 8-bit integers, which an x86 processor multiplies twice as fast as its best float type.

Each token and each row of weights has its own scale, so nothing is calibrated. Both are first rotated by a
Hadamard matrix. That leaves their product unchanged, and spreads the few huge activations that would set the
scale: it more than halves the error.
"""

from functools import cache

import torch
from scipy.linalg import hadamard
from torch import Tensor, nn

from ovd_corpus.fast_paths import FastPaths

BLOCK = 64  # channels rotated together
ZERO = 128  # oneDNN is fast only on unsigned activations
LARGEST = 126  # not 127, since a bfloat16 step is itself rounded
# Without the VNNI instructions, pairs of products are added in 16 bits, which larger weights would overflow.
LARGEST_WEIGHT = LARGEST if torch.cpu._is_vnni_supported() else 64


def has_int8(device: torch.device) -> bool:
    return device.type == "cpu" and torch.backends.cpu.get_cpu_capability() in ("AVX2", "AVX512")


@cache
def _hadamard(dtype: torch.dtype) -> Tensor:
    return torch.tensor(hadamard(BLOCK) / BLOCK**0.5, dtype=dtype)


def _rotate(rows: Tensor, largest: int) -> tuple[Tensor, Tensor]:
    """The rotated rows, and for each the step that fits it into ±largest."""
    rows = (rows.reshape(-1, BLOCK) @ _hadamard(rows.dtype)).view(-1, rows.shape[-1])
    # Positive floats keep their order when read as integers, which torch compares far faster.
    bits = torch.int16 if rows.dtype == torch.bfloat16 else torch.int32
    peaks = rows.abs().view(bits).amax(dim=1, keepdim=True).view(rows.dtype)
    return rows, peaks.div_(largest).clamp_(min=1e-12)


class Quantiser:
    """Remembers its last input, since a layer's projections read the same one in turn."""

    source: Tensor | None = None

    def __call__(self, inputs: Tensor) -> tuple[Tensor, Tensor]:
        if inputs is not self.source:
            rows, steps = _rotate(inputs, LARGEST)
            integers = rows.div_(steps).round_().to(torch.int8).view(torch.uint8).add_(ZERO)
            self.source = inputs
            self.result = integers, steps
        return self.result


class Int8Linear(nn.Module):
    """Takes float32 or bfloat16, and gives the same. It has no gradient."""

    def __init__(self, linear: nn.Linear, quantise: Quantiser) -> None:
        super().__init__()
        rows, steps = _rotate(linear.weight.detach().float(), LARGEST_WEIGHT)
        packed = torch.ops.onednn.qlinear_prepack(rows.div_(steps).round_().to(torch.int8), None)
        self.weights = packed, steps[:, 0], torch.zeros(len(steps), dtype=torch.long)
        self.bias = linear.bias
        self.quantise = quantise

    def forward(self, inputs: Tensor) -> Tensor:
        integers, steps = self.quantise(inputs)
        outputs = torch.ops.onednn.qlinear_pointwise(
            integers, 1.0, ZERO, *self.weights, None, 1.0, 0, inputs.dtype, "none", [], ""
        )
        if self.bias is None:
            outputs.mul_(steps)
        else:
            torch.addcmul(self.bias, outputs, steps, out=outputs)
        return outputs.view(*inputs.shape[:-1], -1)


def use_int8(model: nn.Module) -> None:
    quantise = Quantiser()
    for name, layer in list(model.named_modules()):
        if isinstance(layer, nn.Linear) and layer.in_features % BLOCK == 0:
            model.set_submodule(name, Int8Linear(layer, quantise))


@torch.no_grad()
def prove_int8(paths: FastPaths) -> None:
    """For a doctor: one layer of a vision tower's size."""
    name = "int8 layers"
    if paths.allow(name, True, None if has_int8(torch.device("cpu")) else "the processor lacks AVX2"):
        linear = nn.Linear(768, 3072)
        quantised = Int8Linear(linear, Quantiser())
        tokens = torch.randn(256, 768)
        paths.prove(name, lambda: quantised(tokens.clone()), lambda: linear(tokens), 0.03)
