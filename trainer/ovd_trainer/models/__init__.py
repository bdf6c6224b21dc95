"""The detectors, behind one interface."""

from collections.abc import Callable

from ovd_trainer.models.base import DetectionModel
from ovd_trainer.models.centernet2.model import CenterNet2
from ovd_trainer.models.deformable_detr.model import DeformableDetr
from ovd_trainer.models.faster_rcnn.model import FasterRcnn
from ovd_trainer.models.frozen_clip.model import FrozenClip
from ovd_trainer.recipe import (
    CenterNet2Settings,
    DetrSettings,
    FasterRcnnSettings,
    FrozenClipSettings,
    Recipe,
)

_MODELS: dict[type, Callable[..., DetectionModel]] = {
    DetrSettings: DeformableDetr,
    FasterRcnnSettings: FasterRcnn,
    CenterNet2Settings: CenterNet2,
    FrozenClipSettings: FrozenClip,
}


def build_model(recipe: Recipe, text_width: int) -> DetectionModel:
    """The recipe's detector with random weights. It needs no files."""
    return _MODELS[type(recipe.model)](recipe.model, text_width, recipe.goat)
