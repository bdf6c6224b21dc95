"""Prompt templates, and class names embedded through them."""

from collections.abc import Sequence

import numpy as np
from open_clip import OPENAI_IMAGENET_TEMPLATES

from ovd_corpus.encoders import Encoder
from ovd_corpus.vectors import unit

BEST_TEMPLATES = (
    "itap of a {}.",
    "a bad photo of the {}.",
    "a origami {}.",
    "a photo of the large {}.",
    "a {} in a video game.",
    "art of the {}.",
    "a photo of the small {}.",
)
ALL_TEMPLATES = tuple(template("{}") for template in OPENAI_IMAGENET_TEMPLATES)


def embed_prompts(
    encoder: Encoder, names: Sequence[str], templates: Sequence[str] = BEST_TEMPLATES
) -> np.ndarray:
    """Unit vectors, float32 [names, templates, width]."""
    embeddings = encoder.encode([template.format(name) for name in names for template in templates])
    return embeddings.reshape(len(names), len(templates), encoder.width)


def embed_mean_prompt(
    encoder: Encoder, names: Sequence[str], templates: Sequence[str] = ALL_TEMPLATES
) -> np.ndarray:
    """CLIP's ensemble: the mean over templates, scaled back to unit length. float32 [names, width]."""
    return unit(embed_prompts(encoder, names, templates).mean(axis=1))
