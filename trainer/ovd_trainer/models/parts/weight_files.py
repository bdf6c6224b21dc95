"""A backbone's weights from a file of the user's."""

from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file
from torch import Tensor

from ovd_manifests.errors import UserError

WRAPPERS = ("model", "state_dict")  # keys under which training code keeps the weights
PREFIXES = ("module.", "backbone.", "visual.")  # under which larger models keep their image tower


def read_backbone_file(file: str) -> dict[str, Tensor]:
    """From safetensors, or a PyTorch file of tensors alone. Of a larger model, only its image tower."""
    if not Path(file).is_file():
        raise UserError(f"backbone_weights {file} is not a file")
    try:
        saved: Any = (
            load_file(file) if file.endswith(".safetensors") else torch.load(file, "cpu", weights_only=True)
        )
    except Exception as error:  # unpickling fails with errors of every kind
        raise UserError(
            f"backbone_weights {file} is not a safetensors or PyTorch file of plain tensors "
            f"({type(error).__name__})"
        ) from None
    for wrapper in WRAPPERS:
        saved = saved.get(wrapper, saved) if isinstance(saved, dict) else {}
    items = saved.items() if isinstance(saved, dict) else ()
    weights = {str(key): value for key, value in items if isinstance(value, Tensor)}
    for prefix in PREFIXES:
        inside = {key.removeprefix(prefix): value for key, value in weights.items() if key.startswith(prefix)}
        weights = inside or weights
    return weights


def check_fit(weights: dict[str, Tensor], wanted: dict[str, Tensor], source: str) -> None:
    problems = {
        "missing": wanted.keys() - weights.keys(),
        "unknown": weights.keys() - wanted.keys(),
        "of another shape": {
            key for key in wanted.keys() & weights.keys() if wanted[key].shape != weights[key].shape
        },
    }
    if lines := [f"{len(keys)} {problem}, like {min(keys)}" for problem, keys in problems.items() if keys]:
        raise UserError(f"the tensors of {source} do not fit model.backbone.name: {'; '.join(lines)}")
