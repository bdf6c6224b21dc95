"""Sampling distinct, finished captions for a batch of crops.

A round draws more samples than are missing. Samples that agree so far share one row of the model, a sample
leaves the batch when it ends, and a crop's other samples leave as soon as it has all its captions.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from ovd_manifests.errors import UserError
from ovd_pipeline.captioning.caption_rules import Collection
from ovd_pipeline.captioning.interface import Crop, Decoding
from ovd_pipeline.captioning.settings import CaptionSettings
from ovd_pipeline.captioning.token_rules import TokenRules

CHUNK = 32
# Steering must not make a caption say what the captioner finds implausible. So it favours only tokens whose
# logit is within this much of the best one's, which is about a ninetieth as likely, and lowers all others.
PLAUSIBLE_GAP = 4.5
IMPLAUSIBLE_PENALTY = 5.0


class _Samples:
    """The samples of one round. Those still going are `live`, and each has a row of the model's batch."""

    def __init__(self, collections: list[Collection], counts: list[int], steps: int) -> None:
        self.collections = collections
        self.draws = np.concatenate(
            [each.random.random((count, steps)) for each, count in zip(collections, counts, strict=True)]
        )
        self.owners = np.repeat(np.arange(len(collections)), counts)
        self.tokens = np.zeros((len(self.owners), steps), np.int64)
        self.live = np.arange(len(self.owners))
        self.rows = self.owners

    def row_owners(self, rows: int) -> np.ndarray:
        owners = np.zeros(rows, np.int64)
        owners[self.rows] = self.owners[self.live]
        return owners

    def retire(self, step: int, rules: TokenRules) -> None:
        """Offer the samples that ended at this step. They leave, as do those whose crop has enough."""
        going = np.ones(len(self.live), bool)
        for index in np.flatnonzero(rules.may_end[self.tokens[self.live, step]]):
            sample = self.live[index]
            collection = self.collections[self.owners[sample]]
            text = rules.text_if_ended(self.tokens[sample, : step + 1].tolist()) if collection.room else ""
            going[index] = text is None
            if text:
                collection.offer(text)
        going &= np.array([each.room > 0 for each in self.collections])[self.owners[self.live]]
        self.live = self.live[going]
        self.rows = self.rows[going]

    def branch(self, step: int, tokens: int) -> tuple[np.ndarray, np.ndarray]:
        """Give a new row to each distinct pair of a row and the token drawn from it, and return the pairs."""
        pairs, self.rows = np.unique(self.rows * tokens + self.tokens[self.live, step], return_inverse=True)
        return np.divmod(pairs, tokens)


class Sampler:
    def __init__(self, tokenizer: Any, end_tokens: Sequence[int], settings: CaptionSettings) -> None:
        self.settings = settings
        self.rules = TokenRules(tokenizer, end_tokens, settings)

    def sample(self, decoding: Decoding, crops: Sequence[Crop]) -> list[list[str]]:
        """The captions of crops whose prompts have been read."""
        collections = [Collection(crop, self.settings) for crop in crops]
        steered = [crop.steering for crop in crops if crop.steering is not None]
        steering = torch.stack(steered) if steered else None
        spared = [self.rules.spared_for(crop.name) for crop in crops]
        while any(counts := [each.next_round() for each in collections]):
            self._round(decoding, _Samples(collections, counts, self.settings.max_tokens), steering, spared)
        return [each.captions for each in collections]

    def _round(
        self, decoding: Decoding, samples: _Samples, steering: torch.Tensor | None, spared: list[list[int]]
    ) -> None:
        settings = self.settings
        rules = self.rules
        logits = decoding.restart().clone()
        # A GPU is given its next step first, and the text rules run while it works. That costs each sample
        # one step more, and changes no caption.
        rules_lag = runs_beside_python(logits)
        for step in range(settings.max_tokens):
            owners = samples.row_owners(len(logits))
            logits = rules.restrict(logits, step == 0, [spared[at] for at in owners] if any(spared) else ())
            values, choices = top_k(logits, settings.top_k)
            if rules_lag and step:
                samples.retire(step - 1, rules)
            if steering is not None:
                values, choices = steer(values, choices, steering[torch.from_numpy(owners)[:, None], choices])
            draws = samples.draws[samples.live, step]
            samples.tokens[samples.live, step] = draw_tokens(values, choices, samples.rows, draws, settings)
            is_last = step + 1 == settings.max_tokens
            if is_last or not rules_lag:
                samples.retire(step, rules)
            if is_last or not len(samples.live):
                return
            logits = decoding.step(*samples.branch(step, rules.size))


def runs_beside_python(logits: torch.Tensor) -> bool:
    return not logits.is_cpu


def steer(
    values: torch.Tensor, tokens: torch.Tensor, pushes: torch.Tensor
) -> tuple[torch.Tensor, torch.Tensor]:
    """Each row's best logits and their tokens, pushed, and in order again."""
    is_plausible = values > values[:, :1] - PLAUSIBLE_GAP
    pushed = values.float() + torch.where(is_plausible, pushes, -IMPLAUSIBLE_PENALTY)
    values, order = pushed.sort(descending=True)
    return values, tokens.gather(1, order)


def draw_tokens(
    values: torch.Tensor, tokens: torch.Tensor, rows: np.ndarray, draws: np.ndarray, settings: CaptionSettings
) -> np.ndarray:
    """Temperature and nucleus sampling among the top k: a token for each row number and uniform draw."""
    probabilities = torch.softmax(values.float() / settings.temperature, dim=-1).cpu().numpy()
    if np.isnan(probabilities[:, 0]).any():
        raise UserError("the captioner's logits are not finite: try again with --set precision=float32")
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
