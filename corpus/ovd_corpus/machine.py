"""What both doctors say about this machine before they try anything on it, and their verdict after."""

import os
import platform
from collections.abc import Callable
from importlib.metadata import PackageNotFoundError, version

import torch
from joblib import cpu_count

from ovd_corpus.fast_paths import FastPaths
from ovd_corpus.hardware import (
    choose_dtype,
    default_device,
    driver_version,
    has_nvidia_gpu,
    missing_build_tool,
)
from ovd_manifests.errors import UserError

GIB = 1 << 30


def run_doctor(examine: Callable[[torch.device], FastPaths]) -> None:
    print(machine_report(), flush=True)
    device = default_device()
    if device.type == "cuda":
        print("\nCompiling takes a minute or two.", flush=True)
    paths = examine(device)
    if not paths.are_sound():
        raise UserError(
            "a fast path failed or disagreed with its plain form. Runs will go on without it, and be slower"
        )
    print("\nEvery fast path that ran agrees with its plain form.")


def machine_report() -> str:
    """It refuses nothing, so that it can be printed before `hardware.default_device` does."""
    rows = {
        "System": f"{platform.system()} on {platform.machine()}, Python {platform.python_version()}",
        "Packages": ", ".join(map(_installed, ("ovdkit", "transformers", "triton"))),
        "torch": _torch_build(),
        "Processor": _processor(),
        "Compiler": missing_build_tool() or "a C compiler and Python.h are here",
        "Driver": driver_version() or "no NVIDIA driver",
        "GPUs": _gpus(),
    }
    return "\n".join(f"{label:10} {text}" for label, text in rows.items())


def _installed(package: str) -> str:
    try:
        return f"{package} {version(package)}"
    except PackageNotFoundError:
        return f"no {package}"


def _torch_build() -> str:
    if not torch.version.cuda:
        return f"{torch.__version__}, without CUDA"
    return " ".join([f"{torch.__version__}, for CUDA {torch.version.cuda}", *torch.cuda.get_arch_list()])


def _processor() -> str:
    memory = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    has_bfloat16 = choose_dtype(torch.device("cpu")) == torch.bfloat16
    cores = cpu_count(only_physical_cores=True)
    return f"{cores} cores {'with' if has_bfloat16 else 'without'} bfloat16, {memory / GIB:.0f} GiB of memory"


def _gpus() -> str:
    if torch.backends.mps.is_available():
        return "Apple's, which is used with OVD_DEVICE=mps"
    if not has_nvidia_gpu():
        return "none that this torch can see" if driver_version() else "none"
    if not torch.cuda.is_available():
        return "present, but this torch cannot start them"
    cards = map(torch.cuda.get_device_properties, range(torch.cuda.device_count()))
    return "; ".join(
        f"{card.name} (capability {card.major}.{card.minor}, {card.total_memory / GIB:.0f} GiB)"
        for card in cards
    )
