"""Sampling distinct, finished captions for a batch of crops.

A round draws more samples than are missing. Samples that agree so far share one row of the model, a sample
leaves the batch when it ends, and a crop's other samples leave as soon as it has all its captions.
"""

import hashlib
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from ovd_corpus.names import name_key
from ovd_pipeline.captioning.interface import Captioner, Decoding, Request
from ovd_pipeline.captioning.phrases import (
    answer_opening,
    has_number,
    is_finished,
    naming_pattern,
    talks_about_picture,
)
from ovd_pipeline.captioning.settings import CaptionSettings
from ovd_pipeline.captioning.token_rules import TokenRules

OVERSAMPLING = 1.5  # about a quarter of samples overrun the token cap or repeat another
CHUNK = 32
PLAUSIBLE, PENALTY = 4.5, -5.0  # steering pushes logits within the first of the best; others get the second


class Crop(NamedTuple):
    key: str  # identifies the object, and so seeds its samples
    name: str
    pixels: Any  # from the captioner's `prepare`
    steering: torch.Tensor | None = None  # [vocabulary]: added to the logits of plausible tokens


class _Collection:
    """One crop's captions so far."""

    def __init__(self, crop: Crop, settings: CaptionSettings) -> None:
        digest = hashlib.sha256(f"{settings.seed}/{crop.key}".encode()).digest()
        self.random = np.random.default_rng(int.from_bytes(digest[:16]))
        self.prefix, self.weed = crop.name if settings.prefix == "name" else "", settings.weed
        self.naming = naming_pattern(crop.name) if settings.prefix == "contains" else None
        self.seen = {name_key(article + crop.name) for article in ("", "a", "an", "the")}
        self.captions: list[str] = []

    def offer(self, continuation: str) -> bool:
        caption = " ".join((self.prefix + continuation).split())
        key = name_key(caption)
        if key in self.seen or not is_finished(continuation):
            return False
        if self.naming and not self.naming.search(caption):
            return False
        beyond_name = self.naming.sub("", continuation) if self.naming else continuation
        if self.weed and (talks_about_picture(continuation) or has_number(beyond_name)):
            return False
        self.seen.add(key)
        self.captions.append(caption)
        return True


class Sampler:
    def __init__(self, captioner: Captioner, settings: CaptionSettings) -> None:
        self.captioner, self.settings = captioner, settings
        self.rules = TokenRules(captioner.tokenizer, captioner.end_tokens, settings)
        self.enough = self.most = settings.captions_per_object
        self.max_samples = max(4, math.ceil(OVERSAMPLING * self.enough))
        if settings.select != "none":
            self.most = self.max_samples = max(self.max_samples, math.ceil(settings.candidates * self.enough))

    def caption(self, crops: Sequence[Crop]) -> list[list[str]]:
        """Up to `captions_per_object` captions for each crop; with `select`, all the candidates."""
        size = self.captioner.max_crops or max(1, len(crops))
        return [
            each for start in range(0, len(crops), size) for each in self._batch(crops[start : start + size])
        ]

    @torch.inference_mode()
    def _batch(self, crops: Sequence[Crop]) -> list[list[str]]:
        collections = [_Collection(crop, self.settings) for crop in crops]
        requests = [
            Request(crop.pixels, crop.name, answer_opening(crop.name) if each.prefix else "")
            for crop, each in zip(crops, collections, strict=True)
        ]
        decoding = self.captioner.start(requests, self.max_samples, self.settings.max_tokens)
        room, samples = np.full(len(crops), self.most), np.full(len(crops), self.max_samples)
        steered = [crop.steering for crop in crops if crop.steering is not None]
        steering = torch.stack(steered) if steered else None
        for number in range(self.settings.max_rounds):
            self._round(decoding, collections, samples, room, steering)
            room = np.maximum(0, [self.enough - len(each.captions) for each in collections])
            if not room.any():
                break
            # A crop that is still short has shown that few of its samples count, so each retry draws more.
            samples = np.minimum(self.max_samples, room * 3 * 2 ** min(number, 8))
        return [each.captions for each in collections]

    def _round(
        self,
        decoding: Decoding,
        collections: list[_Collection],
        samples: np.ndarray,
        room: np.ndarray,
        steering: torch.Tensor | None,
    ) -> None:
        steps, rules = self.settings.max_tokens, self.rules
        draws = np.concatenate(
            [c.random.random((n, steps)) for c, n in zip(collections, samples, strict=True)]
        )
        owners = np.repeat(np.arange(len(collections)), samples)
        history = np.zeros((len(owners), steps), np.int64)
        live, rows = np.arange(len(owners)), owners
        logits = decoding.restart().clone()
        for step in range(steps):
            logits = rules.restrict(logits, is_first=step == 0)
            values, choices = top_k(logits, self.settings.top_k)
            if steering is not None:
                row_owners = np.zeros(len(logits), np.int64)
                row_owners[rows] = owners[live]
                values, choices = steer(
                    values, choices, steering[torch.from_numpy(row_owners)[:, None], choices]
                )
            tokens = history[live, step] = draw_tokens(
                values, choices, rows, draws[live, step], self.settings
            )
            going = np.ones(len(live), bool)
            for index in np.flatnonzero(rules.may_end[tokens]):
                owner = owners[live[index]]
                text = rules.text_if_ended(history[live[index], : step + 1].tolist())
                going[index] = text is None
                if text and room[owner]:
                    room[owner] -= collections[owner].offer(text)
            going &= room[owners[live]] > 0
            if step + 1 == steps or not going.any():
                return
            live = live[going]
            branches, rows = np.unique(rows[going] * rules.size + tokens[going], return_inverse=True)
            logits = decoding.step(*np.divmod(branches, rules.size))


def steer(
    values: torch.Tensor, tokens: torch.Tensor, pushes: torch.Tensor
) -> tuple[torch.Tensor, torch.Tensor]:
    """Each row's best logits and their tokens, pushed, and in order again."""
    pushed = values.float() + torch.where(values > values[:, :1] - PLAUSIBLE, pushes, PENALTY)
    values, order = pushed.sort(descending=True)
    return values, tokens.gather(1, order)


def draw_tokens(
    values: torch.Tensor, tokens: torch.Tensor, rows: np.ndarray, draws: np.ndarray, settings: CaptionSettings
) -> np.ndarray:
    """Temperature and nucleus sampling among the top k: a token for each row number and uniform draw."""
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
    chunks = logits.unflatten(1, (CHUNK, -1))  # a chunk is a column, so that maxima are taken side by side
    best = chunks.amax(dim=1).topk(k, sorted=False).indices
    values, places = chunks.gather(2, best[:, None].expand(-1, CHUNK, -1)).flatten(1).topk(k)
    return values, places // k * chunks.shape[2] + best.gather(1, places % k)
