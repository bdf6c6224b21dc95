"""The detectors, behind one interface."""

from ovd_trainer.models.base import DetectionModel
from ovd_trainer.models.detr.model import DeformableDetr
from ovd_trainer.recipe import DetrSettings, Recipe

_MODELS = {DetrSettings: DeformableDetr}


def build_model(recipe: Recipe, text_width: int) -> DetectionModel:
    """The recipe's detector with random weights. It needs no files."""
    return _MODELS[type(recipe.model)](recipe.model, text_width)
