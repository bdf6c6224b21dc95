"""A detector's text side: how its labels and queries become vectors.

This one is for the detectors that work in a CLIP's space, whose labels the shards hold ready embedded.
"""

from collections.abc import Sequence
from functools import cached_property
from pathlib import Path

import msgspec
import numpy as np
import torch
from torch import Tensor

from ovd_corpus.clip_files import clip_reference, same_encoder
from ovd_corpus.encoders import Encoder
from ovd_corpus.loading import load_encoder
from ovd_manifests.errors import UserError
from ovd_manifests.manifest import ModelRef
from ovd_manifests.privacy import is_local_path
from ovd_trainer.data.negatives import Vocabulary
from ovd_trainer.data.shard_set import ShardSet
from ovd_trainer.recipe import InferenceSettings

NAMES_AT_ONCE = 2048


class Word(msgspec.Struct, frozen=True):
    """One that describes objects."""

    text: str
    share: float  # of the described objects, that it is true of
    is_general: bool  # it was judged on many classes, so it serves for any query


class Lesson(msgspec.Struct, frozen=True):
    """What one training run taught a pretrained detector."""

    classes: dict[str, int]  # those that had boxes, with their rows in that run's shards
    commonest: list[str]  # of those
    words: list[Word]
    tuned: str  # the run's `model.tune`


class TextSide:
    lessons: Sequence[Lesson] = ()  # oldest first

    def __init__(self, reference: ModelRef, settings: InferenceSettings) -> None:
        self.reference = reference
        self.settings = settings

    @cached_property
    def encoder(self) -> Encoder:
        """The very encoder that was recorded."""
        return load_encoder(*self.location, precision="float32")

    @cached_property
    def location(self) -> tuple[str, str | None]:
        """Its repository and commit, or its folder."""
        name = self.reference.name
        if not is_local_path(name):
            return name, self.reference.revision
        if not Path(name).is_dir() or not same_encoder(self.reference, clip_reference(name)):
            raise UserError(
                f"the checkpoint's text encoder, {name}, is gone or has changed: "
                "put it back, or tell `evaluate` and `detect` where it is with --text-encoder"
            )
        return name, None

    def own_prompts(self, shards: ShardSet) -> np.ndarray | None:
        """float16 [classes, templates, width] to train with, if those in the shards do not serve."""
        return None

    def embed_labels(self, vocabulary: Vocabulary) -> None:
        """Fill in the embeddings that the shards could not give."""

    def queries(self, names: Sequence[str]) -> Tensor:
        """float32 [names, width], for `DetectionModel.detect`. A row depends on its own name alone."""
        return self._ensemble(self.mean_prompts(names))

    def meaning(self, query: str) -> tuple[str, bool]:
        """The name that a query is taken to ask for, and whether it also describes that thing."""
        return query, False

    def class_queries(self, shards: ShardSet) -> Tensor:
        """`queries` for the shards' classes. Shards made with the same encoder already hold their prompts."""
        if same_encoder(self.reference, shards.text_encoder):
            return self._ensemble(np.asarray(shards.prompts().mean(axis=1, dtype=np.float32)))
        return self.queries([each.name for each in shards.classes])

    def mean_prompts(self, names: Sequence[str]) -> np.ndarray:
        """For each name, the mean of its seven prompts' unit vectors."""
        from ovd_corpus.prompts import embed_prompts  # open_clip takes seconds to import

        parts = (names[first : first + NAMES_AT_ONCE] for first in range(0, len(names), NAMES_AT_ONCE))
        return np.concatenate([embed_prompts(self.encoder, part).mean(axis=1) for part in parts])

    def _ensemble(self, means: np.ndarray) -> Tensor:
        """Scoring against the prompts' plain mean is the same as averaging their logits."""
        texts = torch.from_numpy(means).float()
        return (
            torch.nn.functional.normalize(texts, dim=-1) if self.settings.ensemble == "embeddings" else texts
        )
