"""How fast captioning could be on this hardware."""

from collections.abc import Callable
from functools import partial

import torch

from benchmarks.measure import timed
from ovd_corpus.hardware import default_device, fastest_dtype
from ovd_corpus.int8 import ZERO, Int8Linear, Quantiser

OBJECT_FLOP = 300e9  # the vision tower 215 with no patch merged, the prompt 18, 16 captions of 16 tokens 69
TRIES = 30


def ceiling(in_int8: bool = False) -> float:
    """Objects/s if captioning were nothing but large matrix products, in int8 or the best float type."""
    device = default_device()
    side = 8192 if device.type == "cuda" else 2048
    matrix = torch.randn(side, side, device=device, dtype=fastest_dtype(device))
    product = _int8_product(matrix) if in_int8 else partial(torch.matmul, matrix, matrix.T)
    seconds = min(timed(product)[1] for _ in range(TRIES))
    return 2 * side**3 / seconds / OBJECT_FLOP


def _int8_product(matrix: torch.Tensor) -> Callable[[], torch.Tensor]:
    """The product alone, without the rounding and scaling around it."""
    weights = Int8Linear(torch.nn.Linear(*matrix.shape), Quantiser()).weights
    integers, _ = Quantiser()(matrix)
    multiply = torch.ops.onednn.qlinear_pointwise
    return partial(multiply, integers, 1.0, ZERO, *weights, None, 1.0, 0, matrix.dtype, "none", [], "")
