"""SmolVLM as a captioner: each crop and its prompt are encoded once."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from transformers import AutoModelForImageTextToText, AutoProcessor
from transformers.utils import logging

from ovd_manifests.errors import UserError
from ovd_pipeline.captioning.cpu_float32 import tune_for_cpu
from ovd_pipeline.captioning.interface import Decoding
from ovd_pipeline.captioning.shared_prompt import SharedPromptDecoder

CROPS_PER_VISION_BATCH = {"cpu": 1, "cuda": 64}  # on a CPU, one crop's activations stay in the cache


def load_model(folder: Path, device: torch.device, dtype: torch.dtype) -> tuple[Any, Any]:
    """transformers' model and processor, with the processor's tiling of images turned off."""
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    processor = AutoProcessor.from_pretrained(folder, do_image_splitting=False)
    return AutoModelForImageTextToText.from_pretrained(folder, dtype=dtype).to(device).eval(), processor


def chat_prompt(processor: Any, prompt: str) -> str:
    message = {"role": "user", "content": [{"type": "image"}, {"type": "text", "text": prompt}]}
    return processor.apply_chat_template([message], add_generation_prompt=True)


class SmolVLM:
    """A `Captioner`. It takes the model over, changing how its language model attends."""

    def __init__(self, model: Any, processor: Any, prompt: str) -> None:
        self.model, self.tokenizer, self.device = model.model, processor.tokenizer, model.device
        special = self.tokenizer.get_added_vocab()
        if token := next((text for text in special if text in prompt), None):
            raise UserError(f"setting 'prompt' may not contain {token}, which the captioner reserves")
        self.vocabulary = self.tokenizer.batch_decode([[token] for token in range(len(self.tokenizer))])
        self.vocabulary += [""] * (model.lm_head.out_features - len(self.vocabulary))
        for token in special.values():
            self.vocabulary[token] = ""
        self.end_tokens = [*np.ravel(model.generation_config.eos_token_id), self.tokenizer.eos_token_id]

        images = processor.image_processor
        self.side, self.resample = images.max_image_size["longest_edge"], images.resample
        self.mean = 255 * torch.tensor(images.image_mean, device=self.device)[:, None, None]
        self.std = 255 * torch.tensor(images.image_std, device=self.device)[:, None, None]
        blank = Image.new("RGB", (self.side, self.side))
        self.prompt = processor(text=[chat_prompt(processor, prompt)], images=[[blank]])["input_ids"][0]
        self.prompt = [int(token) for token in self.prompt]
        self.image_start = self.prompt.index(model.config.image_token_id)

        on_gpu = self.device.type == "cuda"
        self.decoder = SharedPromptDecoder(self.model.text_model, model.lm_head, static=on_gpu)
        if on_gpu:
            self.compile()
        elif model.dtype == torch.float32:
            tune_for_cpu(model)

    def compile(self, **options: Any) -> None:
        """Layer by layer: identical layers share one compilation, so that a worker starts in seconds."""
        for layer in (*self.model.vision_model.encoder.layers, *self.model.text_model.layers):
            layer.compile(**options)

    def prepare(self, crop: Image.Image) -> np.ndarray:
        return np.asarray(crop.resize((self.side, self.side), self.resample))

    def start(self, pixels: Sequence[np.ndarray], openings: Sequence[str], rows: int, steps: int) -> Decoding:
        size = CROPS_PER_VISION_BATCH[self.device.type]
        features = torch.cat([self._see(pixels[at : at + size]) for at in range(0, len(pixels), size)])
        answers = self.tokenizer(
            list(openings), add_special_tokens=False, split_special_tokens=True
        ).input_ids
        tokens = torch.tensor([token for answer in answers for token in self.prompt + answer])
        embeddings = self.model.get_input_embeddings()(tokens.to(self.device))
        prompts = embeddings.split([len(self.prompt) + len(answer) for answer in answers])
        for prompt, image in zip(prompts, features, strict=True):
            prompt[self.image_start : self.image_start + len(image)] = image
        return self.decoder.start(prompts, rows, steps)

    def decode(self, tokens: list[int]) -> str:
        return self.tokenizer.backend_tokenizer.decode(tokens)

    def release(self) -> None:
        self.decoder.release()

    def _see(self, pixels: Sequence[np.ndarray]) -> torch.Tensor:
        staged = torch.empty((len(pixels), *pixels[0].shape), dtype=torch.uint8, pin_memory=self.mean.is_cuda)
        np.stack(pixels, out=staged.numpy())
        batch = staged.to(self.device, non_blocking=True).permute(0, 3, 1, 2)
        batch = ((batch - self.mean) / self.std).to(self.model.dtype)
        # The tower's own forward() would wait for the GPU only to learn that no patch is padding.
        tower = self.model.vision_model
        patches = self.side // tower.patch_size
        states = tower.embeddings(batch, batch.new_ones((len(batch), patches, patches), dtype=torch.bool))
        states = tower.encoder(inputs_embeds=states.contiguous()).last_hidden_state
        return self.model.connector(tower.post_layernorm(states))
