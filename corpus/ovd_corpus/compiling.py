"""torch.compile as a fast path: each layer's first real input also goes through its plain form."""

from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch._dynamo.exc import FailOnRecompileLimitHit, TorchDynamoException
from torch.fx.experimental import _config as shape_config
from torch.utils._pytree import tree_leaves, tree_map_only

from ovd_corpus.fast_paths import COMPILED_LAYERS, TOLERANCES, FastPaths
from ovd_corpus.hardware import compile_obstacle

RECOMPILE_LIMIT = 64  # layers of one class share their code, and Swin's blocks come in eight kinds
OPTIONS = {
    "fallback_random": True,  # dropout draws what it would draw without compiling, so the two can be compared
    "deterministic": True,  # the order of a sum is not chosen by timing, which would differ between workers
}


class Compiler:
    """Layer by layer: identical layers share one compilation, which serves every size of input.

    If any layer fails or disagrees, at once or at a later compilation, all go back to their plain form.
    """

    def __init__(self, paths: FastPaths, device: torch.device, dtype: torch.dtype, wanted: bool) -> None:
        self.paths = paths
        self.tolerance = TOLERANCES[dtype]
        if paths.allow(COMPILED_LAYERS, wanted, compile_obstacle(device) if wanted else None):
            torch._dynamo.config.recompile_limit = RECOMPILE_LIMIT
            torch._dynamo.config.fail_on_recompile_limit_hit = True  # or it would stop compiling unseen
            torch._dynamo.config.optimize_ddp = False  # between layers, DDP overlaps its work anyway
            shape_config.use_duck_shape = False  # sizes that happen to be equal at first will not stay so

    @property
    def is_on(self) -> bool:
        return self.paths.is_open(COMPILED_LAYERS)

    def layers(self, layers: Iterable[nn.Module], dynamic: bool = True) -> None:
        """In place. Unless `dynamic`, each size of input is compiled for itself."""
        for layer in layers if self.is_on else ():
            layer.forward = _Compiled(self, layer.forward, list(layer.parameters()), dynamic)

    def function(self, plain: Callable[..., Any]) -> Callable[..., Any]:
        return _Compiled(self, plain, [], dynamic=True) if self.is_on else plain


def compile_form(plain: Callable[..., Any], dynamic: bool) -> Callable[..., Any]:
    return torch.compile(plain, dynamic=dynamic, options=dict(OPTIONS))


class _Compiled:
    def __init__(
        self, compiler: Compiler, plain: Callable[..., Any], parameters: list[nn.Parameter], dynamic: bool
    ) -> None:
        self.compiler = compiler
        self.plain = plain
        self.fast = compile_form(plain, dynamic)
        self.parameters = [each for each in parameters if each.requires_grad]
        self.is_proved = False

    def __call__(self, *arguments: Any, **keywords: Any) -> Any:
        paths = self.compiler.paths
        if not self.is_proved:
            fast, plain = (partial(self._try, form, arguments, keywords) for form in (self.fast, self.plain))
            paths.prove(COMPILED_LAYERS, fast, plain, self.compiler.tolerance)
            self.is_proved = True
        if self.compiler.is_on:
            try:
                return self.fast(*arguments, **keywords)
            except (TorchDynamoException, FailOnRecompileLimitHit) as error:
                paths.give_up(COMPILED_LAYERS, error)
        return self.plain(*arguments, **keywords)

    def _try(self, form: Callable[..., Any], arguments: Any, keywords: Any) -> list[Tensor]:
        """Its outputs and, in training, their gradients. The model's own gradients stay untouched."""
        arguments, keywords = tree_map_only(Tensor, _cut_loose, (arguments, keywords))
        outputs = _tensors(form(*arguments, **keywords))
        if not outputs[0].requires_grad:
            return outputs
        inputs = [each for each in _tensors((arguments, keywords)) if each.requires_grad]
        direction = torch.randn(outputs[0].shape, device=outputs[0].device).to(outputs[0].dtype)
        with torch.autocast(direction.device.type, enabled=False):
            gradients = torch.autograd.grad(
                outputs[0], [*inputs, *self.parameters], direction, materialize_grads=True
            )
        # Of the parameters' gradients only the lengths count. Some are nothing but rounding, and new
        # sampling offsets lie exactly on the cells' edges, where rounding picks one of two slopes.
        lengths = [each.float().norm() for each in gradients[len(inputs) :]]
        return [*outputs, *gradients[: len(inputs)], *([torch.stack(lengths)] if lengths else [])]


def _cut_loose(tensor: Tensor) -> Tensor:
    return tensor.detach().requires_grad_() if tensor.requires_grad else tensor


def _tensors(tree: Any) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, Tensor)]
