"""Stand-ins for the functions of torch that would tie an exported graph to its example's sizes."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode


def take_along_dim(values: Tensor, indices: Tensor, dim: int) -> Tensor:
    shape = list(values.shape)
    shape[dim] = indices.shape[dim]
    return values.gather(dim, indices.expand(shape))


def new_tensor(like: Tensor, data: Any) -> Tensor:
    return torch.tensor(data, dtype=like.dtype, device=like.device)


STAND_INS: dict[Any, Callable[..., Tensor]] = {
    Tensor.take_along_dim: take_along_dim,
    Tensor.new_tensor: new_tensor,
}


class KeepingSizesFree(TorchFunctionMode):
    def __torch_function__(
        self, function: Any, types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        return STAND_INS.get(function, function)(*args, **kwargs or {})
