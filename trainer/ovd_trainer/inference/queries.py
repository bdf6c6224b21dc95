"""Free text as the vectors that a detector is asked about."""

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
import torch
from torch import Tensor

from ovd_corpus.clip_files import clip_reference, same_encoder
from ovd_manifests.errors import UserError
from ovd_manifests.manifest import ModelRef
from ovd_trainer.recipe import InferenceSettings

if TYPE_CHECKING:
    from ovd_corpus.text_encoder import TextEncoder

NAMES_AT_ONCE = 2048


def load_encoder(reference: ModelRef) -> "TextEncoder":
    """The very encoder that a checkpoint recorded."""
    from ovd_corpus.text_encoder import TextEncoder  # open_clip takes seconds to import

    if not Path(reference.name).is_absolute():
        return TextEncoder.load(reference.name, reference.revision, precision="float32")
    if not Path(reference.name).is_dir() or not same_encoder(reference, clip_reference(reference.name)):
        raise UserError(
            f"the checkpoint's text encoder, {reference.name}, is gone or has changed: "
            "put it back, or tell `evaluate` and `detect` where it is with --text-encoder"
        )
    return TextEncoder.load(reference.name, precision="float32")


def embed_names(encoder: "TextEncoder", names: Sequence[str]) -> np.ndarray:
    """For each name, the mean of its seven prompts' unit vectors."""
    from ovd_corpus.prompts import embed_prompts

    parts = (names[first : first + NAMES_AT_ONCE] for first in range(0, len(names), NAMES_AT_ONCE))
    return np.concatenate([embed_prompts(encoder, part).mean(axis=1) for part in parts])


def ensemble(means: np.ndarray, settings: InferenceSettings, device: torch.device) -> Tensor:
    """Scoring against the prompts' plain mean is the same as averaging their logits."""
    texts = torch.from_numpy(means).to(device, torch.float32)
    return torch.nn.functional.normalize(texts, dim=-1) if settings.ensemble == "embeddings" else texts
