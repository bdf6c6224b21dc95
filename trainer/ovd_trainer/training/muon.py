"""Muon (Jordan et al. 2024). torch's takes no convolutions, and uses bfloat16 even where it is emulated."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from ovd_corpus.hardware import choose_dtype

COEFFICIENTS = (3.4445, -4.775, 2.0315)
ITERATIONS = 5


def orthogonalise(matrix: Tensor) -> Tensor:
    """The matrix with its singular values brought near one, by Newton-Schulz iteration."""
    if len(matrix) > matrix.shape[1]:
        return orthogonalise(matrix.T).T
    linear, cubic, quintic = COEFFICIENTS
    matrix = (matrix / matrix.norm().clamp(min=1e-7)).to(choose_dtype(matrix.device))
    for _ in range(ITERATIONS):
        gram = matrix @ matrix.T
        matrix = matrix.addmm(gram.addmm(gram, gram, beta=cubic, alpha=quintic), matrix, beta=linear)
    return matrix


class Muon(torch.optim.Optimizer):
    def __init__(self, groups: Iterable[dict[str, Any]], momentum: float, weight_decay: float) -> None:
        super().__init__(groups, {"lr": 0.0})
        self.momentum = momentum
        self.weight_decay = weight_decay

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        for group in self.param_groups:
            for weight in (each for each in group["params"] if each.grad is not None):
                average = self.state[weight].setdefault("momentum_buffer", torch.zeros_like(weight))
                average.lerp_(weight.grad, 1 - self.momentum)
                update = orthogonalise(weight.grad.lerp(average, self.momentum).flatten(1))
                rate = group["lr"] * max(1, len(update) / update.shape[1]) ** 0.5
                weight.mul_(1 - group["lr"] * self.weight_decay).sub_(update.reshape_as(weight), alpha=rate)
