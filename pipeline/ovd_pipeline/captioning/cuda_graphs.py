"""Replaying a function as a CUDA graph, one for each shape of its inputs."""

from collections.abc import Callable, Hashable, Sequence

import torch


class GraphCache:
    """The graphs share their memory, so a result is valid only until the next call."""

    def __init__(self) -> None:
        self.graphs: dict[Hashable, tuple[torch.cuda.CUDAGraph, list[torch.Tensor]]] = {}
        self.outputs: dict[torch.Size, torch.Tensor] = {}
        self.results: dict[Hashable, torch.Tensor] = {}

    def run(
        self,
        key: Hashable,
        function: Callable[..., torch.Tensor],
        inputs: Sequence[torch.Tensor],
        state: torch.Tensor,
    ) -> torch.Tensor:
        """`state` is what the function changes in a way that running it twice would spoil."""
        if key not in self.graphs:
            self._capture(key, function, [tensor.clone() for tensor in inputs], state)
        graph, buffers = self.graphs[key]
        for buffer, tensor in zip(buffers, inputs, strict=True):
            buffer.copy_(tensor)
        graph.replay()
        return self.results[key]

    def _capture(
        self,
        key: Hashable,
        function: Callable[..., torch.Tensor],
        buffers: list[torch.Tensor],
        state: torch.Tensor,
    ) -> None:
        before = state.clone()
        result = function(*buffers)  # compiles and tunes, neither of which may happen while capturing
        state.copy_(before)
        result = self.results[key] = self.outputs.setdefault(result.shape, result)
        pool = next(iter(self.graphs.values()))[0].pool() if self.graphs else None
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph, pool=pool, capture_error_mode="thread_local"):
            result.copy_(function(*buffers))
        self.graphs[key] = graph, buffers
