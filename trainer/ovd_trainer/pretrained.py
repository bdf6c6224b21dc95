"""A published OWL-ViT or OWLv2, opened like a checkpoint that has learnt nothing."""

import os
import re
from pathlib import Path

from torch import Tensor

from ovd_corpus.clip_files import clip_reference
from ovd_corpus.owl_files import CONFIG, is_owl, owl_folder, owl_shape
from ovd_manifests.errors import UserError
from ovd_manifests.hub import model_folder
from ovd_manifests.manifest import ModelRef
from ovd_manifests.settings import as_plain
from ovd_trainer.checkpoint import EXPORTED, Checkpoint, Header
from ovd_trainer.data.loader import Position
from ovd_trainer.data.streams import Layout
from ovd_trainer.history import History
from ovd_trainer.recipe import load_recipe

RECIPES = {"owlvit": "finetune", "owlv2": "finetune_owlv2"}


def open_model(name: str | os.PathLike[str]) -> Checkpoint:
    """A checkpoint, a run's folder, or the folder or repository of an export or a published detector."""
    name = os.fspath(name)
    if is_owl(Path(name)):
        return Pretrained(name)
    if not is_repository(name):
        return Checkpoint(name)
    try:
        folder = model_folder(
            name, [EXPORTED, CONFIG], lambda each: is_owl(each) or (each / EXPORTED).is_file()
        )
        if is_owl(folder):
            return Pretrained(name)
    except UserError as error:
        raise UserError(f"{name} is neither a checkpoint nor a published OWL-ViT or OWLv2: {error}") from None
    return Checkpoint(folder / EXPORTED)


def is_repository(name: str) -> bool:
    """`owner/name`, unless that is, or could be a slip for, a path in a folder here."""
    return bool(re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", name)) and not Path(name).parent.exists()


def owl_reference(name: str) -> ModelRef:
    owl_folder(name)  # refuses any other kind of model
    return clip_reference(name)


class Pretrained(Checkpoint):
    def __init__(self, name: str) -> None:
        shape = owl_shape(owl_folder(name))
        size = f"test={{short_side: {shape.image_side}, max_side: {shape.image_side}}}"
        recipe = load_recipe(RECIPES[shape.kind], [size, f"model.pretrained={name}"])
        self.url = name
        self.header = Header(
            recipe=as_plain(recipe),
            text_encoder=owl_reference(name),
            text_width=shape.text_width,
            step=0,
            shards="",
            shards_fingerprint=0,
            init=None,
            position=Position(Layout(streams=0, micro_batch=0), []),
            class_names=[],
        )
        self.identity = self.header.text_encoder.revision

    def tensors(self, group: str) -> dict[str, Tensor]:
        return {}

    def history(self) -> History:
        """Which images and classes it was trained on is not known."""
        return History()
