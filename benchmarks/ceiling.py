"""How fast captioning could be on this hardware."""

import torch

from benchmarks.measure import timed
from ovd_corpus.hardware import choose_dtype, default_device

OBJECT_FLOP = 300e9  # the vision tower 215, the prompt 18, and 16 captions of 16 tokens 69


def ceiling() -> float:
    """Objects/s if captioning were nothing but large matrix products, in the hardware's best float type."""
    device = default_device()
    side = 8192 if device.type == "cuda" else 2048
    matrix = torch.randn(side, side, device=device, dtype=choose_dtype(device))
    return 2 * side**3 / min(timed(lambda: matrix @ matrix.T)[1] for _ in range(100)) / OBJECT_FLOP
