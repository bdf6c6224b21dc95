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
TIMED_CALLS = 3
TOLERANCES = {torch.float32: 5e-3, torch.float16: 2e-2, torch.bfloat16: 5e-2}  # GPUs convolve in TF32


class Proof(NamedTuple):
    verdict: Verdict
    detail: str = ""
    seconds: tuple[float, float] | None = None  # of the fast form and of the plain one

    def __str__(self) -> str:
        parts = [f"{self.verdict}: {self.detail}" if self.detail else self.verdict]
        if self.seconds:
            fast, plain = self.seconds
            parts.append(f"{1000 * fast:.3g} ms against the plain form's {1000 * plain:.3g} ms")
        return "; ".join(parts)


class FastPaths:
    """What one run has tried, and with what result. A doctor has both forms `timed` too."""

    def __init__(self, timed: bool = False) -> None:
        self.timed = timed
        self.proofs: dict[str, Proof] = {}
        self.facts: dict[str, str] = {}  # anything else about how it ran, such as {"precision": "int8"}

    def prove(
        self,
        name: str,
        fast: Form,
        plain: Form,
        tolerance: float,
        *,
        wanted: bool = True,
        obstacle: str | None = None,
    ) -> bool:
        """Whether to use a fast path: it is `wanted` by the settings, meets no `obstacle`, runs and agrees.

        `tolerance` bounds the length of each output's error, as a share of the plain output's length.
        Both forms draw the same random numbers, and the run's own stay as they were.
        """
        if not wanted:
            proof = Proof("off")
        elif obstacle:
            proof = Proof("unavailable", obstacle)
        else:
            proof = self._compare(name, fast, plain, tolerance)
        self.proofs[name] = proof
        return proof.verdict == "used"

    def ran(self) -> dict[str, str]:
        """For a manifest or a checkpoint. Details stay out, since a compiler's errors quote local paths."""
        return self.facts | {name: proof.verdict for name, proof in self.proofs.items()}

    def notices(self) -> list[str]:
        """A line for each path that was wanted and is not used."""
        bypassed = ((name, each) for name, each in self.proofs.items() if each.verdict not in ("used", "off"))
        return [f"going on without {name} ({proof.verdict}: {proof.detail})" for name, proof in bypassed]

    def say(self) -> None:
        for notice in self.notices():
            print(notice, file=sys.stderr, flush=True)

    def table(self) -> str:
        """For a doctor: a line for each path."""
        width = max(map(len, self.proofs), default=0)
        return "\n".join(f"  {name:{width}}  {proof}" for name, proof in self.proofs.items())

    def are_sound(self) -> bool:
        return not any(proof.verdict in ("failed", "disagreed") for proof in self.proofs.values())

    def _compare(self, name: str, fast: Form, plain: Form, tolerance: float) -> Proof:
        expected = _outputs(plain)
        try:
            found = _outputs(fast)
        except Exception as error:  # compilers, Triton and CUDA each have errors of their own
            _require_working_gpu(name, error)
            return Proof("failed", _first_line(error))
        if [each.shape for each in found] != [each.shape for each in expected]:
            return Proof("disagreed", "its outputs have other shapes than the plain form's")
        errors = [relative_error(*pair) for pair in zip(found, expected, strict=True)]
        if (worst := max(errors)) > tolerance:
            return Proof("disagreed", f"relative error {worst:.2g}, where {tolerance:.2g} is allowed")
        seconds = (_seconds(fast), _seconds(plain)) if self.timed else None
        return Proof("used", f"relative error {worst:.2g}", seconds)


def relative_error(found: Tensor, expected: Tensor) -> float:
    """Infinite if either holds a NaN. Equal infinities, as in masked logits, agree."""
    difference = torch.where(found == expected, 0, found - expected).norm()
    length = expected.nan_to_num(posinf=0, neginf=0).norm().clamp(min=1e-12)
    return float((difference / length).nan_to_num(nan=torch.inf, posinf=torch.inf))


def _outputs(form: Form) -> list[Tensor]:
    """Copies, since a CUDA graph writes its next result over its last."""
    with torch.random.fork_rng([torch.cuda.current_device()] if torch.cuda.is_initialized() else []):
        torch.manual_seed(0)
        outputs = form()
    tensors = [outputs] if isinstance(outputs, Tensor) else outputs
    return [each.detach().cpu().to(torch.float64, copy=True) for each in tensors]


def _seconds(form: Form) -> float:
    times = []
    for _ in range(TIMED_CALLS):
        start = time.perf_counter()
        form()
        if torch.accelerator.is_available():
            torch.accelerator.synchronize()
        times.append(time.perf_counter() - start)
    return statistics.median(times)


def _require_working_gpu(name: str, error: Exception) -> None:
    """After some errors, such as a stray memory access, CUDA refuses all further work in this process."""
    try:
        if torch.cuda.is_initialized():
            torch.cuda.synchronize()
    except RuntimeError:
        raise GpuError(
            f"{name} failed and left the GPU unusable ({_first_line(error)}): rerun with it turned off"
        ) from None


def _first_line(error: Exception) -> str:
    lines = [line for line in str(error).splitlines() if line.strip() and not line.endswith("raised:")]
    return f"{type(error).__name__}: {lines[0].strip()[:300]}" if lines else type(error).__name__
