"""A trained style model as a `Captioner`, on the shared-prompt path."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch
from PIL import Image

from ovd_corpus.image_encoder import ImageEncoder
from ovd_pipeline.captioning.interface import Decoding, Request
from ovd_pipeline.captioning.shared_prompt import SharedPromptDecoder
from ovd_pipeline.captioning.style_model import load_style_model, style_phrase, training_text


class StyleCaptioner:
    max_crops: int | None = None

    def __init__(self, folder: Path, style: str, device: torch.device, dtype: torch.dtype) -> None:
        self.model, self.tokenizer, clip = load_style_model(folder)
        self.images = ImageEncoder(clip.name, clip.revision, device)
        self.device = device
        self.phrase = style_phrase(style)
        self.end_tokens: Sequence[int] = [self.tokenizer.eos_token_id]
        language_model = self.model.to(device).language_model.to(dtype)
        self.decoder = SharedPromptDecoder(language_model.base_model, language_model.get_output_embeddings())

    def prepare(self, crop: Image.Image) -> np.ndarray:
        return self.images.prepare(crop)

    def start(self, requests: Sequence[Request], rows: int, steps: int) -> Decoding:
        images = torch.from_numpy(self.images.encode([request.pixels for request in requests])).to(
            self.device
        )
        texts = [
            self.phrase + (training_text(request.opening) if request.opening else "") for request in requests
        ]
        tokens = self.tokenizer(texts, split_special_tokens=True).input_ids
        prompts = [
            self.model.embed(image, torch.tensor(each, device=self.device))
            for image, each in zip(images, tokens, strict=True)
        ]
        return self.decoder.start(prompts, rows, steps)
