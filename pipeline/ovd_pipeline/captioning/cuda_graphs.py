"""Replaying a function as a CUDA graph, one for each shape of its inputs."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from ovd_corpus.fast_paths import CUDA_GRAPHS, TOLERANCES, FastPaths


class _Captured(NamedTuple):
    graph: torch.cuda.CUDAGraph
    inputs: list[Tensor]
    output: Tensor


class GraphCache:
    """For a function that may be run twice on the same inputs. A result is valid until the next call.

    The first graph is proved against the function. If any graph fails, the function is run instead.
    """

    def __init__(self, paths: FastPaths, function: Callable[..., Tensor]) -> None:
        self.paths = paths
        self.function = function
        self.captured: dict[tuple[torch.Size, ...], _Captured] = {}
        self.stream = torch.cuda.Stream()
        self.is_proved = False

    def run(self, *inputs: Tensor) -> Tensor:
        shapes = tuple(each.shape for each in inputs)
        if shapes not in self.captured and self.paths.is_open(CUDA_GRAPHS):
            self._add(shapes, inputs)
        if not self.paths.is_open(CUDA_GRAPHS):
            return self.function(*inputs)
        return _replay(self.captured[shapes], inputs)

    def clear(self) -> None:
        """Before any tensor that the function reads is replaced, since graphs hold its address."""
        self.captured.clear()

    def _add(self, shapes: tuple[torch.Size, ...], inputs: tuple[Tensor, ...]) -> None:
        buffers = [each.clone() for each in inputs]
        self.function(*buffers)  # compiles and tunes, neither of which may happen while capturing
        try:
            captured = self.captured[shapes] = self._capture(buffers)
        except torch.OutOfMemoryError:
            raise
        except RuntimeError as error:
            self.paths.give_up(CUDA_GRAPHS, error)
            return
        if not self.is_proved:
            fast, plain = partial(_replay, captured, inputs), partial(self.function, *inputs)
            self.paths.prove(CUDA_GRAPHS, fast, plain, TOLERANCES[captured.output.dtype])
            self.is_proved = True

    def _capture(self, buffers: list[Tensor]) -> _Captured:
        """Not with `torch.cuda.graph`, which empties the allocator's cache every time."""
        graph = torch.cuda.CUDAGraph()
        pool = next(iter(self.captured.values())).graph.pool() if self.captured else None
        torch.cuda.synchronize()
        with torch.cuda.stream(self.stream):
            graph.capture_begin(pool, capture_error_mode="thread_local")
            try:
                output = self.function(*buffers)
            finally:
                graph.capture_end()
        return _Captured(graph, buffers, output)


def _replay(captured: _Captured, inputs: tuple[Tensor, ...]) -> Tensor:
    for buffer, tensor in zip(captured.inputs, inputs, strict=True):
        buffer.copy_(tensor)
    captured.graph.replay()
    return captured.output
