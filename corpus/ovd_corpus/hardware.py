"""Which device and precision to run a model in."""

import os
import shutil
from typing import Literal

import torch
from torch.utils._triton import has_triton

Precision = Literal["auto", "float32", "bfloat16"]


def default_device() -> torch.device:
    return torch.device("cuda" if torch.cuda.is_available() else "cpu")


def choose_dtype(device: torch.device, precision: Precision = "auto") -> torch.dtype:
    """`auto` is bfloat16 where the hardware has it. Emulated, it is far slower than float32."""
    if precision != "auto":
        return getattr(torch, precision)
    if device.type == "cuda":
        native = torch.cuda.is_bf16_supported(including_emulation=False)
    else:
        native = torch.cpu._is_avx512_bf16_supported()
    return torch.bfloat16 if native else torch.float32


def has_compiler() -> bool:
    """Triton needs a C compiler, which slim images lack."""
    return any(map(shutil.which, (os.environ.get("CC", "gcc"), "clang")))


def can_compile(device: torch.device) -> bool:
    """Whether torch.compile can make GPU kernels here."""
    return device.type == "cuda" and has_triton() and has_compiler()
