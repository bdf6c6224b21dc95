"""`select=clip` within the captions stage."""

from collections.abc import Sequence

import numpy as np
import torch

from ovd_corpus.image_encoder import ImageEncoder
from ovd_corpus.text_encoder import TextEncoder
from ovd_manifests.arrays import read_array
from ovd_pipeline.captioning.selection import choose_captions
from ovd_pipeline.stages.context import CLASS_MEANS, Context


class ClipSelector:
    def __init__(self, context: Context, device: torch.device) -> None:
        model, self.count = context.ledger.claim.models["text_encoder"], context.spec.captions_per_object
        self.images = ImageEncoder(model.name, model.revision, device)
        self.texts = TextEncoder.load(model.name, model.revision, device)
        self.class_means = read_array(context.ledger.out, context.ledger.scratch(CLASS_MEANS))

    def select(
        self, candidates: Sequence[list[str]], pixels: Sequence[np.ndarray], classes: Sequence[int]
    ) -> list[list[str]]:
        texts = self.texts.encode_groups(candidates)
        return [
            [captions[at] for at in choose_captions(rows, crop, self.class_means[row], self.count)]
            for captions, rows, crop, row in zip(
                candidates, texts, self.images.encode(pixels), classes, strict=True
            )
        ]
