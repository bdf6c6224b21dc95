"""GPUs are stood in for by the answers that torch and the driver would give."""

import sysconfig

import pytest
import torch

from ovd_corpus import hardware
from ovd_corpus.machine import machine_report
from ovd_manifests.errors import GpuError, UserError

CU130 = ["sm_75", "sm_80", "sm_86", "sm_90", "sm_100", "sm_120", "compute_120"]
CU126 = ["sm_50", "sm_60", "sm_70", "sm_75", "sm_80", "sm_86", "sm_90"]


@pytest.fixture
def machine(monkeypatch, tmp_path):
    def pretend(capability, driver="580.65.06", cuda="13.0", counted=1):
        text = f"NVRM version: NVIDIA UNIX x86_64 Kernel Module  {driver}  Sun Jul 27 07:14:19 UTC 2025\n"
        (tmp_path / "version").write_text(text + "GCC version:  gcc version 12.3.0\n")
        monkeypatch.setattr(hardware, "DRIVER_FILE", tmp_path / "version")
        monkeypatch.setattr(torch.version, "cuda", cuda)
        answers = {
            "device_count": counted,
            "is_available": bool(counted) and driver >= ("580" if cuda == "13.0" else "525"),
            "is_bf16_supported": capability >= (8, 0),
            "get_device_capability": capability,
            "get_device_name": "Card",
            "get_arch_list": CU130 if cuda == "13.0" else CU126,
        }
        for name, answer in answers.items():
            monkeypatch.setattr(torch.cuda, name, lambda *_, answer=answer, **__: answer)

    return pretend


@pytest.mark.parametrize(
    ("setup", "message"),
    [
        (((9, 0), "550.54.15"), r"needs NVIDIA driver 580 .* has 550\.54\.15: run .*torch==\S+\+cu126 "),
        (((8, 0), "470.82.01"), r"update the driver to 525 or later, and run .*whl/cu126"),
        (((7, 0),), r"no kernels for the Card \(compute capability 7\.0\): run .*whl/cu126"),
        (((10, 0), "580.65.06", "12.6"), r"no kernels .*: run .*whl/cu130"),
        (((12, 0), "570.86.10", "12.6"), r"update the driver to 580 or later, and run .*whl/cu130"),
        (((3, 7),), r"see pytorch\.org"),
    ],
)
def test_a_gpu_that_torch_cannot_use_is_refused_with_the_right_install(machine, setup, message):
    machine(*setup)
    with pytest.raises(GpuError, match=message):
        hardware.default_device()


@pytest.mark.parametrize(
    ("capability", "cuda", "dtype"),
    [
        ((6, 1), "12.6", torch.float32),
        ((7, 0), "12.6", torch.float16),
        ((7, 5), "13.0", torch.float16),
        ((8, 9), "13.0", torch.bfloat16),
        ((13, 0), "13.0", torch.bfloat16),
    ],
)
def test_a_gpu_that_it_can_use_gets_its_fastest_precision(machine, capability, cuda, dtype):
    machine(capability, cuda=cuda)
    device = hardware.default_device()
    assert (device.type, hardware.fastest_dtype(device)) == ("cuda", dtype)
    assert hardware.fastest_dtype(device, "float32") == torch.float32


def test_a_gpu_that_is_given_but_not_counted_is_refused_and_a_hidden_one_is_not(machine, monkeypatch):
    machine((9, 0), "550.54.15", counted=0)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "MIG-1234")
    with pytest.raises(GpuError, match="needs NVIDIA driver 580"):
        hardware.default_device()
    assert "550.54.15" in machine_report() and "cannot start them" in machine_report()
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert hardware.default_device().type == "cpu"


def test_an_apple_gpu_is_used_when_asked_for_and_present(monkeypatch):
    monkeypatch.setenv("OVD_DEVICE", "mps")
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: False)
    with pytest.raises(UserError, match="no Apple GPU"):
        hardware.default_device()
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: True)
    assert hardware.fastest_dtype(hardware.default_device()) == torch.float16


def test_a_compiler_without_pythons_header_cannot_compile(monkeypatch, tmp_path):
    monkeypatch.setenv("CC", "sh")
    monkeypatch.setitem(sysconfig.get_config_vars(), "INCLUDEPY", str(tmp_path))
    assert "Python.h is missing" in hardware.compile_obstacle(torch.device("cpu"))
    (tmp_path / "Python.h").touch()
    assert hardware.compile_obstacle(torch.device("cpu")) is None


@pytest.mark.skipif(not hasattr(torch.backends, "python_native"), reason="this torch builds no kernels")
def test_without_a_compiler_torch_builds_no_kernels_of_its_own(machine, monkeypatch):
    machine((9, 0))
    monkeypatch.setenv("CC", "no-such-compiler")
    hardware.default_device()
    is_enabled = torch.backends.python_native.triton.enabled
    torch.backends.python_native.triton.enable()
    assert not is_enabled
