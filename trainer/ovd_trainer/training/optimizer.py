"""The optimiser, its schedule and gradient clipping."""

import math
from typing import Any

import torch
from torch import Tensor, nn

from ovd_trainer.models.base import DetectionModel
from ovd_trainer.recipe import OptimizerSettings
from ovd_trainer.training.muon import Muon

MUON_FACTOR = 6.0  # its rate, as a multiple of that of AdamW, which takes the other parameters
MUON_LEAST_SIDE = 32  # narrower matrices read pixels or give outputs
FIRST_LOSS_SCALE = 2.0**10  # torch's own, 2**16, would have a run skip its first steps
LOSS_SCALE = "loss_scale"  # among a checkpoint's tensors


def learning_rate(settings: OptimizerSettings, step: int, steps: int) -> float:
    """For a step counted from 0."""
    warmth = min(1.0, (step + 1) / max(settings.warmup_steps, 1))
    if settings.schedule == "cosine":
        return settings.lr * warmth * (1 + math.cos(math.pi * step / steps)) / 2
    return settings.lr * warmth * 0.1 ** sum(step >= decay for decay in settings.decay_steps)


class Optimizer:
    def __init__(self, model: DetectionModel, settings: OptimizerSettings, in_float16: bool = False) -> None:
        """In float16 small gradients would round to zero, so the losses are scaled up by `scaler`."""
        self.settings = settings
        self.parameters = {name: each for name, each in model.named_parameters() if each.requires_grad}
        self.scaler = torch.GradScaler(
            next(model.parameters()).device.type, FIRST_LOSS_SCALE, enabled=in_float16
        )

        def groups(names: list[str], scale: float = 1.0) -> list[dict[str, Any]]:
            return [
                {
                    "params": [self.parameters[name] for name in names if model.is_slow(name) == slow],
                    "factor": factor,
                }
                for slow, factor in ((False, scale), (True, scale * settings.slow_lr_factor))
            ]

        tables = [f"{name}.weight" for name, each in model.named_modules() if isinstance(each, nn.Embedding)]
        hidden = [
            name
            for name, each in self.parameters.items()
            if settings.kind == "muon"
            and name not in tables
            and each.ndim > 1
            and min(each.shape[:2]) >= MUON_LEAST_SIDE
        ]
        others = groups([name for name in self.parameters if name not in hidden])
        decay = settings.weight_decay
        usual = (
            torch.optim.SGD(others, momentum=settings.momentum, weight_decay=decay)
            if settings.kind == "sgd"
            else torch.optim.AdamW(others, weight_decay=decay, fused=True)
        )
        self.inner = usual, Muon(groups(hidden, MUON_FACTOR), settings.momentum, decay)
        self.state = self.inner[1].state = usual.state  # one table for both, by parameter

    def clip(self) -> Tensor:
        """Clip the gradients, and return the norm that they had."""
        for optimizer in self.inner:
            self.scaler.unscale_(optimizer)
        parameters = list(self.parameters.values())
        norm = torch.nn.utils.get_total_norm([each.grad for each in parameters if each.grad is not None])
        if self.settings.clip_norm:
            torch.nn.utils.clip_grads_with_norm_(parameters, self.settings.clip_norm, norm)
        if self.settings.clip_value:
            torch.nn.utils.clip_grad_value_(parameters, self.settings.clip_value)
        return norm

    def has_overflowed(self, norm: float) -> bool:
        """Whether the loss scale may be to blame for a gradient that is not finite."""
        return not math.isfinite(norm) and self.scaler.get_scale() > 1

    def step(self, rate: float, skip: bool = False) -> None:
        """Skipped after an overflow, it only lowers the loss scale."""
        for optimizer in self.inner:
            for group in optimizer.param_groups:
                group["lr"] = rate * group["factor"]
            if not skip:
                optimizer.step()
            optimizer.zero_grad()
        self.scaler.update()

    def tensors(self) -> dict[str, Tensor]:
        states = {name: self.state.get(each, {}) for name, each in self.parameters.items()}
        if scaling := self.scaler.state_dict():
            states[LOSS_SCALE] = {kind: torch.tensor(scaling[kind]) for kind in ("scale", "_growth_tracker")}
        return {f"{name}/{kind}": value for name, state in states.items() for kind, value in state.items()}

    def load(self, tensors: dict[str, Tensor]) -> None:
        for key, value in tensors.items():
            name, kind = key.split("/")
            if name == LOSS_SCALE:
                self.scaler.load_state_dict(self.scaler.state_dict() | {kind: value.item()})
                continue
            parameter = self.parameters[name]
            # Fused kernels need each state laid out in memory like its parameter, which may be channels last.
            like = parameter.new_empty(()) if kind == "step" else torch.empty_like(parameter)
            self.state[parameter][kind] = like.copy_(value)
