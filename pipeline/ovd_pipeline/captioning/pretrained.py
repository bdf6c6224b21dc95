"""What all of transformers' image-to-text models have in common: loading, prompts and end tokens."""

import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from transformers import AutoModelForImageTextToText, AutoProcessor
from transformers.utils import logging

from ovd_pipeline.captioning.interface import Request, Turn
from ovd_pipeline.captioning.shared_prompt import Branch, SharedPromptDecoder

SIDE = 448  # for processors that take any size: 256 image tokens in Qwen-VL
logging.set_verbosity_error()
logging.disable_progress_bar()


def load_model(folder: Path, device: torch.device, dtype: torch.dtype) -> tuple[Any, Any]:
    """The model and its processor, with any tiling of images turned off."""
    processor = AutoProcessor.from_pretrained(folder)
    if hasattr(processor.image_processor, "do_image_splitting"):
        processor.image_processor.do_image_splitting = False
    return AutoModelForImageTextToText.from_pretrained(folder, dtype=dtype).to(device).eval(), processor


class Pretrained:
    """The base of captioners that wrap a model and its processor."""

    max_crops: int | None = None

    def __init__(self, model: Any, processor: Any, prompt: str) -> None:
        self.model = model
        self.processor = processor
        self.tokenizer = processor.tokenizer
        ends = model.generation_config.eos_token_id, self.tokenizer.eos_token_id, self.tokenizer.sep_token_id
        self.end_tokens: Sequence[int] = [
            int(token) for each in ends if each is not None for token in np.ravel(each)
        ]
        self._reserved = re.compile("|".join(map(re.escape, self.tokenizer.get_added_vocab())) or "$^")
        self.chat = ""  # the chat template around one image and {prompt}; empty for a plain model
        if getattr(processor, "chat_template", None):
            content = [{"type": "image"}, {"type": "text", "text": "{prompt}"}]
            message = {"role": "user", "content": content}
            self.chat = processor.apply_chat_template([message], add_generation_prompt=True)
        self.template = self.chat.replace("{prompt}", self.as_text(prompt))

    def as_text(self, text: str) -> str:
        """Break up anything that the tokenizer would read as one of its control tokens."""
        return self._reserved.sub(lambda match: f"{match[0][0]} {match[0][1:]}", text)

    def text_for(self, request: Request, template: str) -> str:
        return self._begin_answer(template.replace("{name}", self.as_text(request.name)), request.opening)

    def text_of(self, turn: Turn) -> str:
        return self._begin_answer(self.chat.replace("{prompt}", self.as_text(turn.prompt)), turn.opening)

    def _begin_answer(self, prompt: str, opening: str) -> str:
        return prompt + self.as_text(opening.lstrip() if not prompt or prompt[-1].isspace() else opening)

    def prepare(self, crop: Image.Image) -> Any:
        """Squashed to a square, so that no processor crops the ends off a long object."""
        return crop.resize((SIDE, SIDE), Image.Resampling.LANCZOS)

    def inputs_for(self, request: Request, turn: Turn | None = None) -> Any:
        """For the request's captions, or for a question about its crop."""
        text = self.text_of(turn) if turn else self.text_for(request, self.template)
        start = self.tokenizer.bos_token
        has_start = bool(start) and text.startswith(start)
        inputs = self.processor(
            text=[text], images=[request.pixels], add_special_tokens=not has_start, return_tensors="pt"
        )
        return inputs.to(self.model.device, self.model.dtype)


class SharingPrompts(Pretrained):
    """The base of chat models on the shared-prompt path, where a question costs only its own tokens."""

    decoder: SharedPromptDecoder
    requests: Sequence[Request]  # of the last `start`

    def ask(self, turns: Sequence[Turn]) -> torch.Tensor:
        texts = [self.text_for(request, self.template) for request in self.requests]
        prompts = self.tokenizer(texts, add_special_tokens=False).input_ids
        questions = self.tokenizer(list(map(self.text_of, turns)), add_special_tokens=False).input_ids
        branches = []
        for turn, question in zip(turns, questions, strict=True):
            prompt = prompts[turn.crop]
            shared = len(os.path.commonprefix([prompt, question[:-1]]))  # noqa: RUF071 (tokens)
            branches.append(Branch(turn.crop, len(prompt) - shared, question[shared:]))
        return self.decoder.read_branches(branches)
