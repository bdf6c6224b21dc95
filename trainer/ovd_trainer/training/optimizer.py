"""The optimiser, its schedule and gradient clipping."""

import math

import torch
from torch import Tensor

from ovd_trainer.models.base import DetectionModel
from ovd_trainer.recipe import OptimizerSettings


def learning_rate(settings: OptimizerSettings, step: int, steps: int) -> float:
    """For a step counted from 0."""
    warmth = min(1.0, (step + 1) / max(settings.warmup_steps, 1))
    if settings.schedule == "cosine":
        return settings.lr * warmth * (1 + math.cos(math.pi * step / steps)) / 2
    return settings.lr * warmth * 0.1 ** sum(step >= decay for decay in settings.decay_steps)


class Optimizer:
    def __init__(self, model: DetectionModel, settings: OptimizerSettings) -> None:
        self.settings = settings
        trained = [(name, each) for name, each in model.named_parameters() if each.requires_grad]
        self.parameters = dict(trained)
        groups = [
            {"params": [each for name, each in trained if model.is_slow(name) == slow], "factor": factor}
            for slow, factor in ((False, 1.0), (True, settings.slow_lr_factor))
        ]
        decay = settings.weight_decay
        self.inner = (
            torch.optim.AdamW(groups, weight_decay=decay, fused=True)
            if settings.kind == "adamw"
            else torch.optim.SGD(groups, momentum=settings.momentum, weight_decay=decay)
        )

    def clip(self) -> Tensor:
        """Clip the gradients, and return the norm that they had."""
        parameters = list(self.parameters.values())
        norm = torch.nn.utils.get_total_norm([each.grad for each in parameters if each.grad is not None])
        if self.settings.clip_norm:
            torch.nn.utils.clip_grads_with_norm_(parameters, self.settings.clip_norm, norm)
        if self.settings.clip_value:
            torch.nn.utils.clip_grad_value_(parameters, self.settings.clip_value)
        return norm

    def step(self, rate: float) -> None:
        for group in self.inner.param_groups:
            group["lr"] = rate * group["factor"]
        self.inner.step()
        self.inner.zero_grad()

    def tensors(self) -> dict[str, Tensor]:
        states = {name: self.inner.state.get(each, {}) for name, each in self.parameters.items()}
        return {f"{name}/{kind}": value for name, state in states.items() for kind, value in state.items()}

    def load(self, tensors: dict[str, Tensor]) -> None:
        for key, value in tensors.items():
            name, kind = key.split("/")
            parameter = self.parameters[name]
            # Fused kernels need each state laid out in memory like its parameter, which may be channels last.
            like = parameter.new_empty(()) if kind == "step" else torch.empty_like(parameter)
            self.inner.state[parameter][kind] = like.copy_(value)
