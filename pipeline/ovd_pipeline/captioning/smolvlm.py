"""SmolVLM, the default captioner: the shared-prompt path, with crops prepared and encoded in batches."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import torch
from PIL import Image

from ovd_corpus.cpu_layers import ROUGH, plain_attention, tune_for_cpu
from ovd_corpus.int8 import use_int8
from ovd_pipeline.captioning.interface import Decoding, Request
from ovd_pipeline.captioning.patch_merging import encode_merging, patch_counts
from ovd_pipeline.captioning.pretrained import SharingPrompts
from ovd_pipeline.captioning.shared_prompt import SharedPromptDecoder
from ovd_pipeline.captioning.tree_attention import FUSED

# On a processor, one crop's activations stay in the cache.
CROPS_PER_VISION_BATCH = {"cpu": 1, "mps": 8, "cuda": 64}


class Square(NamedTuple):
    pixels: np.ndarray  # [side, side, 4], as Pillow keeps them: the last channel is padding
    scale: float  # the crop's own side, as a share of this one's


class SmolVLM(SharingPrompts):
    """It takes the model over, changing how its language model attends."""

    def __init__(
        self, model: Any, processor: Any, prompt: str, in_int8: bool = False, merges_patches: bool = False
    ) -> None:
        super().__init__(model, processor, prompt)
        self.merges_patches = merges_patches
        images = processor.image_processor
        self.device = model.device
        self.side = images.max_image_size["longest_edge"]
        self.resample = images.resample
        self.mean = 255 * torch.tensor(images.image_mean, device=self.device)[:, None, None]
        self.std = 255 * torch.tensor(images.image_std, device=self.device)[:, None, None]

        # The tokens up to the image's last are the same for every crop; the rest may hold its name.
        blank = Image.new("RGB", (self.side, self.side))
        tokens = processor(text=[self.template], images=[[blank]], return_tensors="np").input_ids[0]
        places = np.flatnonzero(tokens == model.config.image_token_id)
        self.image_places = slice(places[0], places[-1] + 1)
        self.head_tokens = tokens[: places[-1] + 1].tolist()
        self.tail = self.tokenizer.backend_tokenizer.decode(
            tokens[places[-1] + 1 :], skip_special_tokens=False
        )

        if in_int8:
            use_int8(model)
        if self.device.type == "cpu":
            tune_for_cpu(model)
        if in_int8 and model.dtype == torch.bfloat16:
            model.config.vision_config._attn_implementation = ROUGH
        attend = plain_attention if (self.device.type, model.dtype) == ("cpu", torch.bfloat16) else FUSED
        self.decoder = SharedPromptDecoder(model.model.text_model, model.lm_head, attend)

    def prepare(self, crop: Image.Image) -> Square:
        resized = crop.resize((self.side, self.side), self.resample)
        # `np.asarray` would copy them while holding the GIL, which the thread that feeds a GPU needs.
        pixels = pa.array(resized).flatten().to_numpy().reshape(self.side, self.side, 4)
        return Square(pixels, math.sqrt(crop.width * crop.height) / self.side)

    def start(self, requests: Sequence[Request], rows: int, steps: int) -> Decoding:
        self.requests = requests
        pixels = [request.pixels for request in requests]
        size = CROPS_PER_VISION_BATCH[self.device.type]
        features = torch.cat([self.see(pixels[at : at + size]) for at in range(0, len(pixels), size)])
        texts = [self.text_for(request, self.tail) for request in requests]
        tails = self.tokenizer(texts, add_special_tokens=False).input_ids
        tokens = torch.tensor([token for tail in tails for token in self.head_tokens + tail])
        embeddings = self.model.get_input_embeddings()(tokens.to(self.device))
        prompts = embeddings.split([len(self.head_tokens) + len(tail) for tail in tails])
        for prompt, image in zip(prompts, features, strict=True):
            prompt[self.image_places] = image
        return self.decoder.start(prompts, rows, steps)

    def see(self, squares: Sequence[Square]) -> torch.Tensor:
        """Each crop's image tokens, [crops, tokens, width]."""
        pixels = [square.pixels for square in squares]
        staged = torch.empty((len(pixels), *pixels[0].shape), dtype=torch.uint8, pin_memory=self.mean.is_cuda)
        np.stack(pixels, out=staged.numpy())
        batch = staged.to(self.device, non_blocking=True)[..., :3].permute(0, 3, 1, 2)
        batch = ((batch - self.mean) / self.std).to(self.model.dtype)
        # The tower's own forward() would wait for the GPU only to learn that no patch is padding.
        tower = self.model.model.vision_model
        patches = self.side // tower.patch_size
        states = tower.embeddings(batch, batch.new_ones((len(batch), patches, patches), dtype=torch.bool))
        if self.merges_patches:
            counts = [patch_counts(patches**2, square.scale) for square in squares]
            pairs = zip(states.contiguous(), counts, strict=True)
            states = torch.stack([encode_merging(tower.encoder.layers, *pair) for pair in pairs])
        else:
            states = tower.encoder(inputs_embeds=states.contiguous()).last_hidden_state
        return self.model.model.connector(tower.post_layernorm(states))
