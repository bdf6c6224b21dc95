"""A checkpoint without what only resuming needs, and without what the Hub already has."""

import torch
from msgspec.structs import replace
from torch import Tensor

from ovd_manifests.errors import UserError
from ovd_manifests.hub import model_revision
from ovd_trainer.checkpoint import (
    Borrowed,
    Checkpoint,
    checkpoint_bytes,
    published_backbone,
    weights_checksum,
)
from ovd_trainer.models.parts.backbones import build_backbone
from ovd_trainer.recipe import OwlSettings

LEAST_SAVING = 0.1  # of the file; for less, nobody should have to download a whole backbone


def weights_bytes(saved: Checkpoint) -> bytes:
    """It keeps the history, so that `evaluate` still notices images that were trained on."""
    weights = saved.tensors("model")
    if not weights:
        raise UserError(f"{saved.url} is a published model, so it has no learnt weights to export")
    borrowed, names = _borrowable(saved, weights)
    own = {name: tensor for name, tensor in weights.items() if name not in names}
    header = replace(saved.header, borrowed=borrowed, shards="", init=None)
    return checkpoint_bytes(header, {"model": own, "history": saved.tensors("history")})


def _borrowable(saved: Checkpoint, weights: dict[str, Tensor]) -> tuple[Borrowed | None, set[str]]:
    """The backbone's tensors that are bit for bit as published. OWL's checkpoints never hold such ones."""
    recipe = saved.recipe()
    if (
        isinstance(recipe.model, OwlSettings)
        or recipe.backbone_weights
        or not recipe.model.backbone.pretrained
    ):
        return None, set()
    backbone = build_backbone(recipe.model.backbone)
    same = {
        name: tensor
        for name, tensor in published_backbone(backbone).items()
        if name in weights and torch.equal(tensor, weights[name])
    }
    if _size(same) < LEAST_SAVING * _size(weights):
        return None, set()
    return Borrowed(model_revision(backbone.fetch()), weights_checksum(same)), set(same)


def _size(weights: dict[str, Tensor]) -> int:
    return sum(tensor.nbytes for tensor in weights.values())
