"""A captioner in this process as a `Writer`: each crop is read once, for its questions and its captions."""

from collections.abc import Sequence
from typing import Any

import torch
from PIL import Image

from ovd_corpus.compiling import Compiler
from ovd_corpus.fast_paths import FastPaths
from ovd_pipeline.captioning.caption_rules import opening_for, samples_per_round
from ovd_pipeline.captioning.describing import Describer
from ovd_pipeline.captioning.interface import Answering, Captioner, Crop, Request, Texts, Turn
from ovd_pipeline.captioning.sampler import Sampler, top_k
from ovd_pipeline.captioning.settings import CaptionSettings
from ovd_pipeline.captioning.shared_prompt import SharedPromptDecoder
from ovd_pipeline.captioning.smolvlm import SmolVLM

TOKENS_READ = 64  # of each answer's likeliest


class LocalWriter:
    def __init__(self, captioner: Captioner, settings: CaptionSettings) -> None:
        self.captioner = captioner
        self.settings = settings
        self.sampler = Sampler(captioner.tokenizer, captioner.end_tokens, settings)
        self.answers_questions = isinstance(captioner, Answering)
        self.describer = Describer(settings)
        decoder = getattr(captioner, "decoder", None)
        self.decoder = decoder if isinstance(decoder, SharedPromptDecoder) else None

    def speed_up(self, paths: FastPaths, compile: bool, triton: bool, cuda_graphs: bool) -> None:
        """For the shared-prompt path on an NVIDIA GPU. Each way must prove itself before it is used."""
        if not self.decoder or self.decoder.model.device.type != "cuda":
            return
        compiler = Compiler(paths, self.decoder.model.device, self.decoder.model.dtype, compile)
        self.decoder.speed_up(compiler, triton, cuda_graphs)
        if isinstance(self.captioner, SmolVLM):
            compiler.layers(self.captioner.model.model.vision_model.encoder.layers)

    def prepare(self, crop: Image.Image) -> Any:
        return self.captioner.prepare(crop)

    def has_work(self, crop: Crop) -> bool:
        is_asked = self.answers_questions and self.describer.questions_for(crop)
        return bool(self.settings.captions_per_object or is_asked)

    def write(self, crops: Sequence[Crop]) -> list[Texts]:
        size = self.captioner.max_crops or max(1, len(crops))
        return [each for at in range(0, len(crops), size) for each in self._batch(crops[at : at + size])]

    def release(self) -> None:
        """Free the caches, after running out of memory."""
        if self.decoder:
            self.decoder.release()

    @torch.inference_mode()
    def _batch(self, crops: Sequence[Crop]) -> list[Texts]:
        settings = self.settings
        requests = [Request(crop.pixels, crop.name, opening_for(crop.name, settings)) for crop in crops]
        decoding = self.captioner.start(requests, samples_per_round(settings), settings.max_tokens)
        described: list[tuple[list[str], list[str]]] = [([], []) for _ in crops]
        if self.answers_questions:
            described = self.describer.describe(crops, self._next_tokens)
        captions = self.sampler.sample(decoding, crops)
        return [Texts(own, *phrases) for own, phrases in zip(captions, described, strict=True)]

    def _next_tokens(self, turns: Sequence[Turn]) -> list[list[tuple[str, float]]]:
        assert isinstance(self.captioner, Answering)
        texts = self.sampler.rules.texts
        logits = self.captioner.ask(turns)[:, : len(texts)]
        probabilities, tokens = top_k(logits.float().softmax(dim=-1), TOKENS_READ)
        return [
            [(texts[token], probability) for token, probability in zip(*row, strict=True)]
            for row in zip(tokens.tolist(), probabilities.tolist(), strict=True)
        ]
