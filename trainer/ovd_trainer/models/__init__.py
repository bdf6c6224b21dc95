"""The detectors, behind one interface."""

from collections.abc import Callable, Sequence

from ovd_manifests.manifest import ModelRef
from ovd_trainer.models.base import DetectionModel
from ovd_trainer.models.centernet2.model import CenterNet2
from ovd_trainer.models.deformable_detr.model import DeformableDetr
from ovd_trainer.models.faster_rcnn.model import FasterRcnn
from ovd_trainer.models.frozen_clip.model import FrozenClip
from ovd_trainer.models.owl.model import Owl
from ovd_trainer.models.owl.text import OwlText
from ovd_trainer.models.text import Lesson, TextSide
from ovd_trainer.recipe import (
    CenterNet2Settings,
    DetrSettings,
    FasterRcnnSettings,
    FrozenClipSettings,
    OwlSettings,
    Recipe,
)

_MODELS: dict[type, Callable[..., DetectionModel]] = {
    DetrSettings: DeformableDetr,
    FasterRcnnSettings: FasterRcnn,
    CenterNet2Settings: CenterNet2,
    FrozenClipSettings: FrozenClip,
}


def text_side(recipe: Recipe, encoder: ModelRef, lessons: Sequence[Lesson] = ()) -> TextSide:
    if isinstance(recipe.model, OwlSettings):
        return OwlText(encoder, recipe.test, lessons)
    return TextSide(encoder, recipe.test)


def build_model(recipe: Recipe, text_width: int, text: TextSide | None = None) -> DetectionModel:
    """The recipe's detector, with random weights where it learns.

    Only OWL needs files, and its text side. Without one, the others take texts that are already embedded.
    """
    if isinstance(text, OwlText):
        return Owl(recipe, text_width, text)
    model = _MODELS[type(recipe.model)](recipe.model, text_width, recipe.goat)
    model.wants_triton = recipe.run.triton
    if text:
        model.text = text
    return model
