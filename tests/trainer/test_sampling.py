import os
import subprocess
import sys

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from ovd_trainer.models.deformable_detr import sampling

needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
needs_triton = pytest.mark.skipif(not sampling.HAS_TRITON, reason="needs Triton")


def random_inputs(shapes, queries, heads=2, channels=8, points=2, seed=0, device="cpu"):
    """Some locations lie outside the maps, and some far outside."""
    torch.manual_seed(seed)
    sizes = [width * height for width, height in shapes]
    levels = torch.tensor([(*shape, sum(sizes[:n])) for n, shape in enumerate(shapes)], dtype=torch.int32)
    weights = torch.rand(2, queries, heads, len(shapes), points)
    locations = torch.rand(*weights.shape, 2) * 1.6 - 0.3
    locations[0, 0, 0, 0, 0] = torch.tensor([1e6, -1e6])
    return [
        each.to(device) for each in (torch.randn(2, sum(sizes), heads, channels), levels, locations, weights)
    ]


def with_gradients(form, values, levels, locations, weights):
    leaves = [each.clone().requires_grad_() for each in (values, locations, weights)]
    output = form(leaves[0], levels, *leaves[1:]).float()
    (output * torch.arange(output.numel(), device=output.device).view(output.shape).sin()).sum().backward()
    return [output, *(each.grad.float() for each in leaves)]


def assert_matches_plain(form, values, *rest):
    tolerance = 1e-4 if values.dtype == torch.float32 else 2e-2
    expected = with_gradients(sampling.sample_plain, values.float(), *rest)
    for found, wanted in zip(with_gradients(form, values, *rest), expected, strict=True):
        torch.testing.assert_close(found, wanted, rtol=0, atol=tolerance * max(1, wanted.abs().max().item()))


def check_fused(device):
    for queries, channels, dtype in ((37, 32, torch.float32), (5, 12, torch.float32), (5, 32, torch.float16)):
        values, *rest = random_inputs([(5, 3), (1, 2)], queries, channels=channels, device=device)
        assert_matches_plain(sampling.sample_fused, values.to(dtype), *rest)
    compiled = torch.compile(
        lambda *inputs: sampling.sample_fused(*inputs), backend="aot_eager", fullgraph=True, dynamic=True
    )
    assert_matches_plain(compiled, *random_inputs([(5, 3), (1, 2)], 3, device=device))


def test_the_plain_form_is_transformers():
    from transformers.models.deformable_detr.modeling_deformable_detr import MultiScaleDeformableAttention

    def theirs(values, _, locations, weights):
        return MultiScaleDeformableAttention()(values, None, [(3, 5), (2, 1)], None, locations, weights, 64)

    assert_matches_plain(theirs, *random_inputs([(5, 3), (1, 2)], 7))


@settings(max_examples=40)
@given(
    st.lists(st.tuples(st.integers(1, 7), st.integers(1, 7)), min_size=1, max_size=4),
    *[st.integers(1, 5)] * 4,
    st.integers(0, 1000),
)
def test_the_sparse_form_and_its_gradients(shapes, queries, heads, channels, points, seed):
    assert_matches_plain(
        sampling.sample_sparse, *random_inputs(shapes, queries, heads, channels, points, seed)
    )


@pytest.mark.parametrize("value", [torch.nan, torch.inf, -1e30])
def test_wild_locations_stay_within_memory_and_their_own_query(value):
    values, levels, locations, weights = random_inputs([(5, 3)], 4)
    locations[:, 0] = value
    output, *_ = with_gradients(sampling.sample_sparse, values, levels, locations, weights)
    assert output[:, 1:].isfinite().all()


@needs_triton
def test_the_kernels_in_tritons_interpreter():
    code = f"from {__name__} import check_fused; check_fused('cpu')"
    environment = os.environ | {"TRITON_INTERPRET": "1", "PYTHONPATH": os.pathsep.join(sys.path)}
    subprocess.run([sys.executable, "-c", code], env=environment, check=True)


@needs_triton
@pytest.mark.parametrize("name", ["forward_kernel", "backward_kernel"])
def test_the_kernels_compile_for_an_h100(name):
    import triton
    from triton.backends.compiler import GPUTarget

    from ovd_trainer.models.deformable_detr import sampling_triton

    kernel = getattr(sampling_triton, name)
    constants = {"HEADS": 8, "CHANNELS": 32, "LEVELS": 4, "POINTS": 4, "ROWS": 32, "LANES": 32}
    types = {"levels": "*i32", "tokens": "i32", "queries": "i32"} | dict.fromkeys(constants, "constexpr")
    types |= dict.fromkeys(["values", "output", "output_gradient"], "*bf16")
    source = triton.compiler.ASTSource(
        kernel, {each: types.get(each, "*fp32") for each in kernel.arg_names}, constants
    )
    assert triton.compile(source, GPUTarget("cuda", 90, 32)).asm["cubin"]


@needs_gpu
@needs_triton
def test_the_kernels_on_a_gpu():
    check_fused("cuda")
    values, *rest = random_inputs([(100, 76), (50, 38), (25, 19), (13, 10)], 300, 8, 32, 4, device="cuda")
    assert_matches_plain(sampling.sample_fused, values.bfloat16(), *rest)
