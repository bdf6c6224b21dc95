"""LLaVA and Qwen-VL on the shared-prompt path. Each model's own forward pass builds its prompt."""

from collections.abc import Sequence
from typing import Any

import torch

from ovd_pipeline.captioning.interface import Decoding, Request
from ovd_pipeline.captioning.pretrained import SharingPrompts
from ovd_pipeline.captioning.shared_prompt import SharedPromptDecoder

FAMILIES = ("llava", "llava_next", "qwen2_vl", "qwen2_5_vl")
LANGUAGE_MODELS = ("llama", "qwen2", "qwen2_vl_text", "qwen2_5_vl_text")


class _Reached(Exception):
    """Carries the language model's arguments out of the forward pass that was about to call it."""


def can_share_prompt(config: Any) -> bool:
    text = config.get_text_config()
    is_windowed = "sliding_attention" in (getattr(text, "layer_types", None) or ())
    return config.model_type in FAMILIES and text.model_type in LANGUAGE_MODELS and not is_windowed


class ChatCaptioner(SharingPrompts):
    def __init__(self, model: Any, processor: Any, prompt: str) -> None:
        super().__init__(model, processor, prompt)
        self.decoder = SharedPromptDecoder(model.model.language_model, model.lm_head)

    def start(self, requests: Sequence[Request], rows: int, steps: int) -> Decoding:
        self.requests = requests
        arguments = [self._language_model_arguments(request) for request in requests]
        prompts = [each["inputs_embeds"][0] for each in arguments]
        positions = None
        if arguments[0].get("position_ids") is not None:  # Qwen-VL numbers image tokens along three axes
            positions = torch.cat([each["position_ids"][..., 0, :] for each in arguments], dim=-1)
        return self.decoder.start(prompts, rows, steps, positions)

    def _language_model_arguments(self, request: Request) -> dict[str, Any]:
        def stop(_module: Any, _positional: Any, keywords: dict[str, Any]) -> None:
            raise _Reached(keywords)

        with self.decoder.model.register_forward_pre_hook(stop, with_kwargs=True):
            try:
                self.model(**self.inputs_for(request), use_cache=False)
            except _Reached as reached:
                return reached.args[0]
        raise RuntimeError("the model never called its language model")
