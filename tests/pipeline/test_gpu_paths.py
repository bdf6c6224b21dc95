"""The captioner's Triton kernel, compiled layers and CUDA graphs. What can be tested without a GPU is."""

import os
import subprocess
import sys
from importlib.util import find_spec

import numpy as np
import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend

from ovd_corpus import compiling
from ovd_corpus.fast_paths import FastPaths
from ovd_pipeline.captioning import cuda_graphs, tree_attention
from ovd_pipeline.captioning.interface import Turn
from ovd_pipeline.captioning.local import LocalWriter
from tests.pipeline import tiny_families
from tests.pipeline.test_captioners import CPU, chat_reference, compare, load, requests_for

GPU = torch.device("cuda")
needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
needs_triton = pytest.mark.skipif(not find_spec("triton"), reason="needs Triton")
TURNS = [Turn(0, "What color?", " It is"), Turn(0, "Where?", " On"), Turn(2, "What is it made of?", " Of")]


class Replayed:
    """Stands for a `GraphCache`, so that steps are padded as on a GPU."""

    def __init__(self, function):
        self.run = function

    def clear(self):
        pass


@torch.inference_mode()
def check(folder, device, prepare):
    """Logits against the model's own forward pass, and answers against the plain path's."""
    captioner, settings = load(str(folder), device, prompt="See the {name}.")
    plain, _ = load(str(folder), prompt="See the {name}.")
    prepare(captioner, settings)
    requests = requests_for(captioner)
    compare(captioner, requests, chat_reference(folder, settings.prompt), atol=5e-3, rounds=1)
    plain.start(requests, 4, 4)
    torch.testing.assert_close(captioner.ask(TURNS).cpu(), plain.ask(TURNS), atol=5e-3, rtol=1e-4)
    return captioner


def check_on_a_gpu(folder, *wanted):
    paths = FastPaths()
    check(folder, GPU, lambda captioner, settings: LocalWriter(captioner, settings).speed_up(paths, *wanted))
    return paths.ran()


def check_in_the_interpreter(folder):
    """As on a GPU, but traced graphs run as they are. Batches of other sizes must need no new ones."""
    traced = CompileCounterWithBackend("aot_eager")
    compiling.compile_form = lambda plain, dynamic: torch.compile(
        plain, backend=traced, dynamic=dynamic, fullgraph=True
    )
    paths = FastPaths()

    def speed_up(captioner, _settings):
        decoder = captioner.decoder
        decoder.speed_up(compiling.Compiler(paths, CPU, torch.float32, wanted=True), True, False)
        decoder.graphs = Replayed(decoder._padded_step)

    captioner = check(folder, CPU, speed_up)
    assert paths.ran() == {"compiled layers": "used", "Triton kernels": "used", "CUDA graphs": "off"}
    before = traced.frame_count
    with torch.inference_mode():
        for crops in (2, 5):
            decoding = captioner.start((requests_for(captioner) * 2)[:crops], 30, 3)
            decoding.restart()
            decoding.step(np.zeros(crops, np.int64), np.arange(crops))
    assert traced.frame_count == before <= 3, (before, traced.frame_count)


def test_the_kernel_and_padded_steps_in_tritons_interpreter(tiny_captioner):
    pytest.importorskip("triton", "3.8")  # the loops of 3.6's interpreter fail under NumPy 2.4
    code = f"import sys, {__name__} as tests; tests.check_in_the_interpreter(sys.argv[1])"
    environment = os.environ | {"TRITON_INTERPRET": "1", "PYTHONPATH": os.pathsep.join(sys.path)}
    subprocess.run([sys.executable, "-c", code, tiny_captioner], env=environment, check=True)


@needs_triton
def test_the_kernel_compiles_for_an_h100():
    import triton
    from triton.backends.compiler import GPUTarget

    from ovd_pipeline.captioning.tree_kernel import attention_kernel

    constants = {"KEY_HEADS": 3, "GROUPS": 3, "SIZE": 64, "LANES": 64, "BLOCK": 64}
    types = {"visible": "*i1", "spans": "*i64", "capacity": "i32", "mask_stride": "i32"}
    types |= dict.fromkeys(constants, "constexpr")
    signature = {name: types.get(name, "*bf16") for name in attention_kernel.arg_names}
    source = triton.compiler.ASTSource(attention_kernel, signature, constants)
    assert triton.compile(source, GPUTarget("cuda", 90, 32)).asm["cubin"]


@needs_triton
def test_a_wrong_kernel_is_bypassed_and_takes_the_graphs_with_it(tiny_captioner, monkeypatch):
    monkeypatch.setattr(tree_attention, "attend_to_spans", lambda queries, *_: queries)
    paths = FastPaths()
    compiler = compiling.Compiler(paths, CPU, torch.float32, wanted=False)
    check(tiny_captioner, CPU, lambda captioner, _: captioner.decoder.speed_up(compiler, True, True))
    assert list(paths.ran().values()) == ["off", "disagreed", "unavailable"]


@needs_gpu
@pytest.mark.parametrize("family", ["smolvlm", "llava", "qwen2_vl"])
def test_every_path_is_used_on_a_gpu(tiny_captioner, tmp_path, family):
    if family != "smolvlm":
        getattr(tiny_families, family)(tmp_path)
    ran = check_on_a_gpu(tiny_captioner if family == "smolvlm" else tmp_path, True, True, True)
    assert ran == dict.fromkeys(["compiled layers", "Triton kernels", "CUDA graphs"], "used")


@needs_gpu
def test_every_path_can_be_turned_off(tiny_captioner):
    assert set(check_on_a_gpu(tiny_captioner, False, False, False).values()) == {"off"}


@needs_gpu
def test_a_graph_that_replays_wrongly_is_bypassed(tiny_captioner, monkeypatch):
    monkeypatch.setattr(cuda_graphs, "_replay", lambda captured, _: torch.ones_like(captured.output))
    assert check_on_a_gpu(tiny_captioner, False, True, True)["CUDA graphs"] == "disagreed"


@needs_gpu
def test_a_function_that_cannot_be_captured_is_run_as_it_is():
    paths = FastPaths()
    graphs = cuda_graphs.GraphCache(paths, lambda values: values * values.sum().item())
    assert graphs.run(torch.ones(3, device=GPU)).tolist() == [3, 3, 3]
    assert paths.ran() == {"CUDA graphs": "failed"}
    assert torch.rand(3, device=GPU).max() < 1  # a capture that was left open would forbid this
