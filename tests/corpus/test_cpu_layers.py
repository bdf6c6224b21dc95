"""The processor's fast layers against the exact ones."""

import os
import subprocess
import sys

import pytest
import torch

from ovd_corpus.cpu_layers import rough_attention
from ovd_corpus.int8 import has_int8, use_int8

needs_int8 = pytest.mark.skipif(not has_int8(torch.device("cpu")), reason="needs AVX2")


@torch.no_grad()
def int8_error(dtype):
    torch.manual_seed(0)
    layers = torch.nn.Sequential(torch.nn.Linear(256, 70))
    inputs = torch.randn(2, 5, 256)
    inputs[..., 3] = 30
    layers[0].weight[:, 3] = 0
    inputs[0, 0] *= 1000
    inputs[1, 1] = 0
    expected = layers(inputs)
    use_int8(layers.to(dtype))
    return ((layers(inputs.to(dtype)) - expected).norm(dim=-1) / expected.norm(dim=-1)).max()


@needs_int8
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_int8_survives_huge_channels_and_tokens(dtype):
    assert int8_error(dtype) < 0.05


@needs_int8
def test_int8_does_not_overflow_with_avx2_alone():
    program = (
        "import runpy, sys, torch; torch.cpu._is_vnni_supported = lambda: False; "
        "assert runpy.run_path(sys.argv[1])['int8_error'](torch.float32) < 0.05"
    )
    environment = os.environ | {"ONEDNN_MAX_CPU_ISA": "AVX2"}
    subprocess.run([sys.executable, "-c", program, __file__], env=environment, check=True)


@pytest.mark.parametrize("spread", [0.1, 1, 3, 1000])
def test_rough_attention_is_close_to_the_exact_one_and_always_finite(spread):
    torch.manual_seed(0)
    queries, keys, values = torch.randn(3, 200, 64).bfloat16()
    found = rough_attention(queries * spread, keys, values, None, scale=1 / 8).float()
    exact = ((queries * spread).float() @ keys.float().T / 8).softmax(dim=-1) @ values.float()
    assert found.abs().max() <= 1.02 * values.abs().max()
    assert spread == 1000 or (found - exact).norm() < 0.03 * exact.norm()
