import re

import pytest
import torch

from ovd_corpus import compiling
from ovd_corpus.fast_paths import FastPaths
from ovd_manifests.store import Store
from ovd_trainer.checkpoint import Checkpoint
from ovd_trainer.data.batches import pad_images
from ovd_trainer.doctor import examination
from ovd_trainer.models import build_model
from ovd_trainer.models.deformable_detr import sampling
from ovd_trainer.training.loop import train
from tests.trainer.samples import CPU, WIDTH, tiny_recipe

needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


def shifted(values, levels, locations, weights):
    return sampling.sample_plain(values, levels, locations + 0.01, weights)


@pytest.fixture
def on_the_processor(monkeypatch):
    monkeypatch.setattr("ovd_corpus.machine.default_device", lambda: CPU.device)


def test_the_doctor_reports_the_machine_the_paths_and_both_rates(command, on_the_processor, capsys):
    assert command("doctor", "--set", "run.precision=float32") == 0
    report = capsys.readouterr().out
    assert torch.__version__ in report and re.search("sparse sampling +used: relative error", report)
    ours, theirs = map(float, re.findall(r"([\d.]+) images/s", report))
    assert float(re.search(r"ratio +([\d.]+)", report)[1]) == pytest.approx(ours / theirs, rel=0.05)


def test_the_doctor_fails_on_a_broken_path(command, on_the_processor, monkeypatch, capsys):
    monkeypatch.setattr(examination, "sample_sparse", shifted)
    monkeypatch.setattr(examination, "transformers_step", lambda *_: lambda: None)
    assert "disagreed with its plain form" in command("doctor", "--set", "model.backbone.name=test_resnet")
    assert re.search("sparse sampling +disagreed", capsys.readouterr().out)


def test_a_run_goes_on_without_a_broken_compiler_and_records_it(shards, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(compiling, "compile_form", lambda plain, _: lambda *inputs: 1.5 * plain(*inputs))
    for name, wanted in (("plain", "false"), ("broken", "true")):
        assert train(tiny_recipe("steps=2", f"run.compile={wanted}"), shards, Store(tmp_path / name), CPU)
    plain, broken = Checkpoint(tmp_path / "plain"), Checkpoint(tmp_path / "broken")
    torch.testing.assert_close(broken.tensors("model"), plain.tensors("model"), rtol=0, atol=0)
    assert plain.header.ran == {"precision": "float32", "compiled layers": "off"}
    assert broken.header.ran == {"precision": "float32", "compiled layers": "disagreed"}
    assert capsys.readouterr().err.count("going on without compiled layers (disagreed") == 1


@pytest.mark.skipif(not sampling.HAS_TRITON, reason="needs Triton")
def test_a_wrong_kernel_is_caught_even_while_detecting(monkeypatch):
    for kernel, verdict in ((sampling.sample_sparse, "used"), (shifted, "disagreed")):
        monkeypatch.setattr(sampling, "sample_fused", kernel)
        paths = FastPaths()
        with torch.inference_mode(), torch.autocast("cpu", torch.bfloat16):
            assert sampling.prove_kernels(paths, CPU.device, True, 2, 8, 2) == (verdict == "used")
        assert paths.ran() == {"Triton kernels": verdict}


@needs_gpu
@torch.inference_mode()
def test_detections_on_a_gpu_are_the_same_with_the_kernels_on_off_or_broken(monkeypatch):
    images = pad_images([torch.randint(256, (64, 96, 3), dtype=torch.uint8).numpy()]).to(torch.device("cuda"))
    texts = torch.eye(3, WIDTH, device="cuda")

    def scores(wanted, verdict):
        torch.manual_seed(0)
        model = build_model(tiny_recipe(f"run.triton={wanted}"), WIDTH).cuda().eval()
        (found,) = model.detect(images, texts, 10)
        assert model.how_it_ran() == {"Triton kernels": verdict}
        return found.scores

    expected = scores("false", "off")
    torch.testing.assert_close(scores("true", "used"), expected, rtol=1e-3, atol=1e-6)
    monkeypatch.setattr(sampling, "sample_fused", shifted)
    torch.testing.assert_close(scores("true", "disagreed"), expected)
