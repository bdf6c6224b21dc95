"""Fast paths that prove themselves against their plain form at start-up, and are bypassed if they cannot."""

import statistics
import sys
import time
from collections.abc import Callable, Sequence
from typing import Literal, NamedTuple

import torch
from torch import Tensor

from ovd_manifests.errors import GpuError

Form = Callable[[], Tensor | Sequence[Tensor]]  # one computation on fixed inputs; it may be called again
Verdict = Literal["used", "off", "unavailable", "failed", "disagreed"]
COMPILED_LAYERS = "compiled layers"
TRITON_KERNELS = "Triton kernels"
CUDA_GRAPHS = "CUDA graphs"
TIMED_CALLS = 3
TOLERANCES = {torch.float32: 1e-2, torch.float16: 5e-2, torch.bfloat16: 1e-1}  # GPUs convolve in TF32


class Proof(NamedTuple):
    verdict: Verdict
    reason: str = ""  # why a path that was wanted is not used
    error: float = 0.0
    seconds: tuple[float, float] = (0.0, 0.0)  # of the fast form and of the plain one, if they were timed

    @property
    def is_bypassed(self) -> bool:
        return self.verdict not in ("used", "off")

    def __str__(self) -> str:
        if self.verdict != "used":
            return f"{self.verdict}: {self.reason}" if self.reason else self.verdict
        fast, plain = self.seconds
        timing = f"; {1000 * fast:.3g} ms against the plain form's {1000 * plain:.3g} ms" if fast else ""
        return f"used: relative error {self.error:.2g}{timing}"


class FastPaths:
    """What one run has tried, and with what result."""

    def __init__(self, timed: bool = False, aloud: bool = False) -> None:
        """A doctor has both forms `timed` too. With `aloud`, a bypassed path is said at once."""
        self.timed = timed
        self.aloud = aloud
        self.proofs: dict[str, Proof] = {}
        self.facts: dict[str, str] = {}  # anything else about how it ran, such as {"precision": "int8"}

    def allow(self, name: str, wanted: bool, obstacle: str | None = None) -> bool:
        """Whether a path may be tried: the settings want it, and nothing that it needs is missing."""
        if not wanted:
            self._record(name, Proof("off"))
        elif obstacle:
            self._record(name, Proof("unavailable", obstacle))
        return self.is_open(name)

    def is_open(self, name: str) -> bool:
        """Whether nothing has ruled the path out so far."""
        return name not in self.proofs or self.proofs[name].verdict == "used"

    def prove(self, name: str, fast: Form, plain: Form, tolerance: float) -> bool:
        """Whether a path runs and agrees. One with several parts is proved for each, under one name.

        `tolerance` bounds the length of each output's error, as a share of the plain output's length.
        Both forms draw the same random numbers, and the run's own stay as they were.
        """
        if not self.is_open(name):
            return False
        expected = _outputs(plain)
        try:
            found = _outputs(fast)
        except torch.OutOfMemoryError:  # not the path's fault, and a smaller batch may mend it
            raise
        except Exception as error:  # compilers, Triton and CUDA each have errors of their own
            self.give_up(name, error)
            return False
        if [each.shape for each in found] != [each.shape for each in expected]:
            self._record(name, Proof("disagreed", "its outputs have other shapes than the plain form's"))
        elif (worst := max(map(relative_error, found, expected))) > tolerance:
            reason = f"relative error {worst:.2g}, where {tolerance:.2g} is allowed"
            self._record(name, Proof("disagreed", reason))
        else:
            self._record_agreement(name, worst, fast, plain)
        return self.is_open(name)

    def give_up(self, name: str, error: Exception) -> None:
        _require_working_gpu(name, error)
        self._record(name, Proof("failed", _first_line(error)))

    def note_precision(self, dtype: torch.dtype) -> None:
        self.facts["precision"] = str(dtype).removeprefix("torch.")

    def ran(self) -> dict[str, str]:
        """For a manifest or a checkpoint. Reasons stay out, since a compiler's errors quote local paths."""
        return self.facts | {name: proof.verdict for name, proof in self.proofs.items()}

    def notices(self) -> list[str]:
        """A line for each path that was wanted and is not used."""
        return [_notice(name, proof) for name, proof in self.proofs.items() if proof.is_bypassed]

    def table(self) -> str:
        """For a doctor: a line for each fact and each path."""
        rows = self.facts | {name: str(proof) for name, proof in self.proofs.items()}
        width = max(map(len, rows), default=0)
        return "\n".join(f"  {name:{width}}  {text}" for name, text in rows.items())

    def are_sound(self) -> bool:
        return not any(proof.verdict in ("failed", "disagreed") for proof in self.proofs.values())

    def _record_agreement(self, name: str, error: float, fast: Form, plain: Form) -> None:
        """A path's error is that of its worst part, and its time is that of all its parts."""
        earlier = self.proofs.get(name, Proof("used"))
        seconds = earlier.seconds
        if self.timed:
            seconds = (seconds[0] + median_seconds(fast), seconds[1] + median_seconds(plain))
        self._record(name, Proof("used", error=max(error, earlier.error), seconds=seconds))

    def _record(self, name: str, proof: Proof) -> None:
        if self.aloud and proof.is_bypassed and self.is_open(name):
            print(_notice(name, proof), file=sys.stderr, flush=True)
        self.proofs[name] = proof


def relative_error(found: Tensor, expected: Tensor) -> float:
    """Infinite if only one holds a NaN or an infinity. Equal infinities, as in masked logits, agree."""
    agree = (found == expected) | (found.isnan() & expected.isnan())
    difference = torch.where(agree, 0, found - expected).norm()
    length = expected.nan_to_num(posinf=0, neginf=0).norm().clamp(min=1e-12)
    return float((difference / length).nan_to_num(nan=torch.inf, posinf=torch.inf))


def median_seconds(work: Callable[[], object], calls: int = TIMED_CALLS) -> float:
    """The GPU's share of the work included."""
    times = []
    for _ in range(calls):
        _wait_for_gpu()
        start = time.perf_counter()
        work()
        _wait_for_gpu()
        times.append(time.perf_counter() - start)
    return statistics.median(times)


def _wait_for_gpu() -> None:
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    elif torch.backends.mps.is_available():
        torch.mps.synchronize()


def _outputs(form: Form) -> list[Tensor]:
    """Copies, since a CUDA graph writes its next result over its last."""
    with torch.random.fork_rng([torch.cuda.current_device()] if torch.cuda.is_initialized() else []):
        torch.manual_seed(0)
        outputs = form()
    tensors = [outputs] if isinstance(outputs, Tensor) else outputs
    return [each.detach().to(torch.float32, copy=True) for each in tensors]


def _notice(name: str, proof: Proof) -> str:
    return f"going on without {name} ({proof})"


def _require_working_gpu(name: str, error: Exception) -> None:
    """After some errors, such as a stray memory access, CUDA refuses all further work in this process."""
    try:
        _wait_for_gpu()
    except RuntimeError:
        raise GpuError(
            f"{name} failed and left the GPU unusable ({_first_line(error)}): rerun with it turned off"
        ) from None


def _first_line(error: Exception) -> str:
    lines = [line for line in str(error).splitlines() if line.strip() and not line.endswith("raised:")]
    return f"{type(error).__name__}: {lines[0].strip()[:300]}" if lines else type(error).__name__
