"""What every benchmark reports, and how it is timed."""

import time
from collections.abc import Callable
from typing import NamedTuple, TypeVar

T = TypeVar("T")


class Result(NamedTuple):
    name: str
    value: float
    unit: str
    baseline: str = ""
    baseline_value: float | None = None

    def beside(self, baseline: str, value: float) -> "Result":
        return self._replace(baseline=baseline, baseline_value=value)


def timed(function: Callable[[], T]) -> tuple[T, float]:
    """The function's result and the seconds it took, the GPU's work included."""
    import torch  # not at the top: benchmarks of memory import this module too

    start = time.perf_counter()
    result = function()
    if torch.cuda.is_available():
        torch.cuda.synchronize()
    return result, time.perf_counter() - start
