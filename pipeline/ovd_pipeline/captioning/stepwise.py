"""Any other model, a crop at a time. It reads crop and prompt once, but each caption copies their cache."""

import copy
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from transformers import Cache

from ovd_pipeline.captioning.interface import Decoding, Request, Turn
from ovd_pipeline.captioning.pretrained import Pretrained


class CopiedCache:
    """A `Decoding` of one crop, from the output of its prompt and a model's ordinary forward pass."""

    def __init__(self, prompt_output: Any, forward: Callable[..., Any], length: int | None = None) -> None:
        """The prompt's `length` is for models that cannot tell a token's position from their cache."""
        self.length = length
        self.forward = forward
        self.first_logits = prompt_output.logits[:, -1]
        # transformers' versions name the cache differently, each the same in outputs and arguments.
        self.keyword, self.prompt_cache = next(
            item for item in prompt_output.items() if isinstance(item[1], Cache)
        )

    def restart(self) -> torch.Tensor:
        self.cache = copy.deepcopy(self.prompt_cache)
        self.depth = 0
        return self.first_logits

    def step(self, parents: np.ndarray, tokens: np.ndarray) -> torch.Tensor:
        device = self.first_logits.device
        self.cache.reorder_cache(torch.from_numpy(parents).to(device))
        tokens_in = torch.from_numpy(tokens).to(device)[:, None]
        options: dict[str, Any] = {self.keyword: self.cache}
        if self.length is not None:
            options["position_ids"] = torch.full_like(tokens_in, self.length + self.depth)
            options["attention_mask"] = tokens_in.new_ones((len(tokens), self.length + self.depth + 1))
        self.depth += 1
        return self.forward(input_ids=tokens_in, use_cache=True, **options).logits[:, -1]


class Stepwise(Pretrained):
    """Chat models. Each question reads the crop again."""

    max_crops: int | None = 1

    def start(self, requests: Sequence[Request], rows: int, steps: int) -> Decoding:
        self.request = requests[0]
        return CopiedCache(self.model(**self.inputs_for(self.request), use_cache=True), self.model)

    def ask(self, turns: Sequence[Turn]) -> torch.Tensor:
        outputs = (self.model(**self.inputs_for(self.request, turn), use_cache=False) for turn in turns)
        return torch.cat([output.logits[:, -1] for output in outputs])


class Plain(Pretrained):
    """GIT, which takes no prompt and only continues a caption."""

    max_crops: int | None = 1

    def start(self, requests: Sequence[Request], rows: int, steps: int) -> Decoding:
        tokens = self.plain_tokens(requests[0])
        pixels = self.inputs_for(requests[0]).pixel_values
        output = self.model(input_ids=tokens, pixel_values=pixels, use_cache=True)
        return CopiedCache(output, self._continue_git, tokens.shape[1])

    def _continue_git(self, **inputs: Any) -> Any:
        """In transformers 5.17, GIT adds its cache's length to the positions. This puts them back."""
        own = {"position_ids": inputs["position_ids"]}
        embeddings = self.model.git.embeddings
        with embeddings.register_forward_pre_hook(
            lambda _, args, given: (args, given | own), with_kwargs=True
        ):
            return self.model(**inputs)

    def plain_tokens(self, request: Request) -> torch.Tensor:
        """The start token and the opening, without the end token that the tokenizer adds."""
        tokens = self.tokenizer(self.text_for(request, ""), return_tensors="pt").input_ids[:, :-1]
        return tokens.to(self.model.device)


class Blip(Plain):
    """Its text decoder reads the image through cross-attention."""

    def start(self, requests: Sequence[Request], rows: int, steps: int) -> Decoding:
        image = self.model.vision_model(self.inputs_for(requests[0]).pixel_values).last_hidden_state
        tokens = self.plain_tokens(requests[0])
        tokens[:, 0] = self.model.config.text_config.bos_token_id
        forward = partial(self._decode, image)
        return CopiedCache(forward(input_ids=tokens, use_cache=True), forward)

    def _decode(self, image: torch.Tensor, input_ids: torch.Tensor, **options: Any) -> Any:
        images = image.expand(len(input_ids), -1, -1)
        return self.model.text_decoder(input_ids=input_ids, encoder_hidden_states=images, **options)
