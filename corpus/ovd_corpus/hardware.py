"""Which device and precision to run a model in, and whether the installed torch can use the GPU."""

import os
import re
import shutil
import sysconfig
import warnings
from importlib.metadata import version
from pathlib import Path
from typing import Literal

import torch
from torch.utils._triton import has_triton

from ovd_manifests.errors import GpuError, UserError

Precision = Literal["auto", "float32", "bfloat16", "float16"]

DRIVER_FILE = Path("/proc/driver/nvidia/version")
OLDEST_DRIVERS = {12: 525, 13: 580}  # for each major version of CUDA
# PyTorch's published builds, newest first: their tag, their CUDA, and the compute capabilities that they run.
BUILDS = [("cu130", 13, range(75, 130)), ("cu126", 12, range(50, 100))]
ON_PROCESSORS = "To run on the processors instead, set CUDA_VISIBLE_DEVICES="


def default_device() -> torch.device:
    """The GPU if there is one. One that torch cannot use is refused, so that no job crawls on unnoticed."""
    if os.environ.get("OVD_DEVICE"):
        return _apple_gpu()
    if has_nvidia_gpu():
        check_gpu(torch.cuda.current_device() if torch.cuda.is_initialized() else 0)
        return torch.device("cuda")
    return torch.device("cpu")


def has_nvidia_gpu() -> bool:
    """Usable or not: torch counts GPUs through the driver's own library, which answers at any version."""
    with warnings.catch_warnings(action="ignore"):
        if torch.cuda.device_count() > 0:
            return True
    # That library does not count MIG instances, and fails between a driver's upgrade and the next boot.
    is_given_one = re.match(r"\d|GPU-|MIG-", os.environ.get("CUDA_VISIBLE_DEVICES", ""))
    return bool(torch.version.cuda and is_given_one and DRIVER_FILE.exists())


def check_gpu(index: int = 0) -> None:
    """Refuse a GPU whose driver or architecture does not suit the installed torch, naming one that does."""
    with warnings.catch_warnings(action="ignore"):  # torch only warns of both
        if not torch.cuda.is_available():
            raise GpuError(f"{_why_unavailable()}. {ON_PROCESSORS}")
        major, minor = torch.cuda.get_device_capability(index)
    capability = 10 * major + minor
    if torch.version.cuda and not any(_runs_on(code, capability) for code in torch.cuda.get_arch_list()):
        raise GpuError(
            f"torch {torch.__version__} has no kernels for the {torch.cuda.get_device_name(index)} "
            f"(compute capability {major}.{minor}): {_advice(capability)}. {ON_PROCESSORS}"
        )
    # Newer versions of torch build Triton kernels even for plain operations, and crash if they cannot.
    if missing_build_tool() and (own_kernels := getattr(torch.backends, "python_native", None)):
        own_kernels.triton.disable()


def driver_version() -> str | None:
    found = re.search(r"\b\d{3,}\.\d+(\.\d+)?", DRIVER_FILE.read_text()) if DRIVER_FILE.exists() else None
    return found[0] if found else None


def choose_dtype(device: torch.device, precision: Precision = "auto") -> torch.dtype:
    """`auto` is bfloat16 where the hardware has it. Emulated, it is far slower than float32."""
    if precision != "auto":
        return getattr(torch, precision)
    if device.type == "cuda":
        is_native = torch.cuda.is_bf16_supported(including_emulation=False)
    else:
        is_native = device.type == "cpu" and torch.cpu._is_avx512_bf16_supported()
    return torch.bfloat16 if is_native else torch.float32


def fastest_dtype(device: torch.device, precision: Precision = "auto") -> torch.dtype:
    """As `choose_dtype`, but float16 on a T4, a V100 or an Apple GPU.

    Its range is narrow: it is for models that are known or proved to stay within it, and for scaled losses.
    """
    dtype = choose_dtype(device, precision)
    if precision != "auto" or dtype != torch.float32 or device.type == "cpu":
        return dtype
    has_tensor_cores = device.type == "mps" or torch.cuda.get_device_capability(device) >= (7, 0)
    return torch.float16 if has_tensor_cores else dtype


def missing_build_tool() -> str | None:
    """Triton and torch.compile build Python modules in C, for which slim images lack the means."""
    compilers = [os.environ["CC"]] if "CC" in os.environ else ["gcc", "clang"]
    if not any(map(shutil.which, compilers)):
        return "there is no C compiler; install gcc"
    if not Path(sysconfig.get_config_var("INCLUDEPY"), "Python.h").exists():
        return f"Python.h is missing; install python{sysconfig.get_python_version()}-dev"
    return None


def compile_obstacle(device: torch.device) -> str | None:
    """Why torch.compile or Triton cannot make kernels for this device, if they cannot."""
    if device.type == "cuda" and not has_triton():
        return "Triton is not installed, or does not support this GPU"
    return missing_build_tool()


def _apple_gpu() -> torch.device:
    if os.environ["OVD_DEVICE"] != "mps":
        raise UserError("OVD_DEVICE can only be mps, for an Apple GPU; CUDA_VISIBLE_DEVICES chooses NVIDIA's")
    if not torch.backends.mps.is_available():
        raise UserError("OVD_DEVICE is mps, but torch finds no Apple GPU on this machine")
    return torch.device("mps")


def _why_unavailable() -> str:
    installed = f"torch {torch.__version__}"
    if not torch.version.cuda:
        return f"{installed} was built without CUDA: {_advice()}"
    driver = driver_version()
    needed = OLDEST_DRIVERS.get(int(torch.version.cuda.split(".")[0]), 0)
    if driver and int(driver.split(".")[0]) < needed:
        return (
            f"{installed} needs NVIDIA driver {needed} or later, and this machine has {driver}: {_advice()}"
        )
    return f"{installed} cannot start this machine's GPU: see what nvidia-smi says of it and of its driver"


def _runs_on(code: str, capability: int) -> bool:
    """Machine code (sm_80) runs on later GPUs of its generation, and PTX (compute_80) on all later ones."""
    kind, _, number = code.partition("_")
    target = int(number.rstrip("af"))
    return target <= capability and (kind == "compute" or target // 10 == capability // 10)


def _advice(capability: int | None = None) -> str:
    builds = [(tag, cuda) for tag, cuda, runs in BUILDS if capability is None or capability in runs]
    if not builds:
        return "see pytorch.org for a build that has them"
    driver = driver_version()
    for tag, cuda in builds:
        if driver is None or int(driver.split(".")[0]) >= OLDEST_DRIVERS[cuda]:
            return f"run `{_install_command(tag)}`"
    tag, cuda = builds[-1]
    return f"update the driver to {OLDEST_DRIVERS[cuda]} or later, and run `{_install_command(tag)}`"


def _install_command(tag: str) -> str:
    packages = (f"{name}=={version(name).partition('+')[0]}+{tag}" for name in ("torch", "torchvision"))
    return f".venv/bin/pip install {' '.join(packages)} --index-url https://download.pytorch.org/whl/{tag}"
