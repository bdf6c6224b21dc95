"""`select=clip` within the captions stage."""

from collections.abc import Sequence

import numpy as np
import torch

from ovd_corpus.image_encoder import ImageEncoder
from ovd_corpus.text_encoder import TextEncoder
from ovd_manifests.arrays import read_array
from ovd_pipeline.captioning.interface import Crop, Texts, Writer
from ovd_pipeline.captioning.selection import choose_captions, word_pushes
from ovd_pipeline.captioning.token_rules import TokenRules
from ovd_pipeline.jobs.shards.context import CLASS_MEANS, Context


class ClipSelector:
    def __init__(self, context: Context, rules: TokenRules | None, device: torch.device) -> None:
        """A server has no `rules`, and is not steered."""
        model = context.ledger.claim.models["text_encoder"]
        self.count = context.spec.captions_per_object
        self.images = ImageEncoder(model.name, model.revision, device)
        self.texts = TextEncoder.load(model.name, model.revision, device)
        self.class_means = read_array(context.ledger.out, context.ledger.scratch(CLASS_MEANS))
        self.size = rules.size if rules else 0
        words = rules.words if rules else {}
        self.tokens = torch.tensor(list(words), dtype=torch.long, device=device)
        self.words = torch.from_numpy(self.texts.encode(list(words.values()))).to(device)

    def write(
        self, writer: Writer, crops: Sequence[Crop], pixels: Sequence[np.ndarray], classes: Sequence[int]
    ) -> list[Texts]:
        """Steer sampling to the words that set each crop apart from its class, and keep the best captions."""
        contrasts = self.images.encode(pixels) - self.class_means[list(classes)]
        if self.size:
            steering = self.words.new_zeros(len(crops), self.size)
            steering[:, self.tokens] = word_pushes(self.words, torch.from_numpy(contrasts).to(self.words))
            crops = [crop._replace(steering=own) for crop, own in zip(crops, steering, strict=True)]
        written = writer.write(crops)
        embeddings = self.texts.encode_groups([each.captions for each in written])
        return [
            each._replace(captions=[each.captions[at] for at in choose_captions(rows, contrast, self.count)])
            for each, rows, contrast in zip(written, embeddings, contrasts, strict=True)
        ]
