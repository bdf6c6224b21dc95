"""Sampling distinct, finished captions for a batch of crops.

A round draws more samples than are missing. Samples that agree so far share one row of the model, a sample
leaves the batch when it ends, and a crop's other samples leave as soon as it has all its captions.
"""

import hashlib
import math
import re
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch

from ovd_pipeline.captioning.interface import Captioner, Decoding
from ovd_pipeline.captioning.phrases import answer_opening, ends_sentence, is_finished, repeat_key
from ovd_pipeline.settings import CaptionSettings

OVERSAMPLING = 1.5  # about a quarter of samples overrun the token cap or repeat another
CHUNK = 32


class Crop(NamedTuple):
    key: str  # identifies the object, and so seeds its samples
    name: str
    pixels: np.ndarray


class _Collection:
    """One crop's captions so far."""

    def __init__(self, crop: Crop, settings: CaptionSettings) -> None:
        digest = hashlib.sha256(f"{settings.seed}/{crop.key}".encode()).digest()
        self.random = np.random.default_rng(int.from_bytes(digest[:16]))
        self.prefix = crop.name if settings.prefix == "name" else ""
        self.seen = {repeat_key(article + crop.name) for article in ("", "a", "an", "the")}
        self.captions: list[str] = []

    def offer(self, continuation: str) -> bool:
        caption = " ".join((self.prefix + continuation).split())
        key = repeat_key(caption)
        if key in self.seen or not is_finished(continuation):
            return False
        self.seen.add(key)
        self.captions.append(caption)
        return True


class Sampler:
    def __init__(self, captioner: Captioner, settings: CaptionSettings) -> None:
        self.captioner, self.settings = captioner, settings
        self.max_samples = max(4, math.ceil(OVERSAMPLING * settings.captions_per_object))
        vocabulary = captioner.vocabulary
        self.is_end = np.isin(np.arange(len(vocabulary)), captioner.end_tokens)
        self.is_break = np.array([not text or "\n" in text for text in vocabulary]) & ~self.is_end
        may_close = np.array([bool(re.search(r"[.!?\"\u201d)]", text)) for text in vocabulary])
        self.may_end = may_close | self.is_end | self.is_break
        # The name must stay a word of its own: "cup" may not grow into "cupcake".
        opener = r" \w|,$" if settings.prefix == "name" else r" ?\w"
        self.cannot_open = torch.tensor([not re.match(opener, text) for text in vocabulary])

    @torch.no_grad()
    def caption(self, crops: Sequence[Crop]) -> list[list[str]]:
        """Up to `captions_per_object` captions for each crop."""
        settings = self.settings
        collections = [_Collection(crop, settings) for crop in crops]
        openings = [answer_opening(each.prefix) if each.prefix else "" for each in collections]
        pixels = [crop.pixels for crop in crops]
        decoding = self.captioner.start(pixels, openings, self.max_samples, settings.max_tokens)
        missing = np.full(len(crops), settings.captions_per_object)
        for number in range(settings.max_rounds):
            # A crop that is still short has shown that few of its samples count, so each retry draws more.
            samples = np.minimum(self.max_samples, 4 * missing * 2 ** min(number // 2, 8))
            self._round(decoding, collections, samples, missing)
            if not missing.any():
                break
        return [each.captions for each in collections]

    def _round(
        self, decoding: Decoding, collections: list[_Collection], samples: np.ndarray, missing: np.ndarray
    ) -> None:
        steps, size = self.settings.max_tokens, len(self.is_end)
        draws = np.concatenate(
            [c.random.random((n, steps)) for c, n in zip(collections, samples, strict=True)]
        )
        owners = np.repeat(np.arange(len(collections)), samples)
        history = np.zeros((len(owners), steps), np.int64)
        live, rows = np.arange(len(owners)), owners
        logits = decoding.restart()
        logits = logits.masked_fill(self.cannot_open.to(logits.device), -math.inf)
        for step in range(steps):
            tokens = history[live, step] = draw_tokens(logits, rows, draws[live, step], self.settings)
            going = np.ones(len(live), bool)
            for index in np.flatnonzero(self.may_end[tokens]):
                owner = owners[live[index]]
                text = self._text_if_ended(history[live[index], : step + 1].tolist())
                going[index] = text is None
                if text and missing[owner]:
                    missing[owner] -= collections[owner].offer(text)
            going &= missing[owners[live]] > 0
            if step + 1 == steps or not going.any():
                return
            live = live[going]
            branches, rows = np.unique(rows[going] * size + tokens[going], return_inverse=True)
            logits = decoding.step(branches // size, branches % size)

    def _text_if_ended(self, tokens: list[int]) -> str | None:
        """None while the sample goes on, and empty if it broke off."""
        if self.is_break[tokens[-1]]:
            return ""
        if self.is_end[tokens[-1]]:
            return self.captioner.decode(tokens[:-1]).rstrip()
        text = self.captioner.decode(tokens).rstrip()
        return text if ends_sentence(text) else None


def draw_tokens(
    logits: torch.Tensor, rows: np.ndarray, draws: np.ndarray, settings: CaptionSettings
) -> np.ndarray:
    """Temperature, top-k and then nucleus sampling: a token for each row number and uniform draw."""
    values, tokens = top_k(logits, settings.top_k)
    probabilities = torch.softmax(values.float() / settings.temperature, dim=-1).cpu().numpy()
    cumulative = probabilities.cumsum(axis=1)
    last = np.minimum((cumulative < settings.top_p).sum(axis=1), cumulative.shape[1] - 1)
    mass = cumulative[np.arange(len(last)), last]
    chosen = (cumulative[rows] < (draws * mass[rows])[:, None]).sum(axis=1)
    return tokens.cpu().numpy()[rows, chosen]


def top_k(logits: torch.Tensor, k: int) -> tuple[torch.Tensor, torch.Tensor]:
    """`torch.topk`, several times faster: the k best values lie in the k chunks with the highest maxima."""
    size = logits.shape[1]
    if size % CHUNK or size < 4 * k * CHUNK:
        return logits.topk(min(k, size))
    chunks = logits.unflatten(1, (-1, CHUNK))
    best = chunks.amax(dim=2).topk(k, sorted=False).indices
    values, places = chunks.gather(1, best[:, :, None].expand(-1, -1, CHUNK)).flatten(1).topk(k)
    return values, best.gather(1, places // CHUNK) * CHUNK + places % CHUNK
