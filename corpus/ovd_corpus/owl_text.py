"""OWL's text tower, which has 16 positions. A longer text is read in several windows."""

import math
from collections.abc import Sequence
from itertools import chain, groupby, islice
from pathlib import Path

import numpy as np
import torch
from torch.nn import functional as F
from transformers import CLIPTokenizer

from ovd_corpus.encoders import Encoder
from ovd_corpus.owl_files import load_owl, towers
from ovd_corpus.vectors import unit
from ovd_manifests.errors import UserError

MOST_TOKENS = 77  # CLIP's limit
OPENING = 7  # tokens that every window repeats, since a text usually names its object first
TEXTS_PER_BATCH = 256
Tokens = tuple[int, ...]


class OwlTextEncoder(Encoder):
    def __init__(self, folder: Path, device: torch.device) -> None:
        model = towers(load_owl(folder))
        self.tower = model.text_model.to(device)
        self.projection = model.text_projection.to(device)
        self.tokenizer = CLIPTokenizer.from_pretrained(folder)
        self.device = device
        self.width = self.projection.out_features
        self.positions: int = self.tower.embeddings.position_embedding.num_embeddings

    def tokenize(self, text: str) -> list[int]:
        # In the published tokenizers "!" is the padding token, which must not be split off as special.
        return self.tokenizer(text, split_special_tokens=True, verbose=False).input_ids

    def encode(self, texts: Sequence[str]) -> np.ndarray:
        windows = {text: self._windows(text) for text in dict.fromkeys(texts)}
        vectors: dict[Tokens, np.ndarray] = {}
        # Windows of one length need no padding.
        by_length = sorted(dict.fromkeys(chain.from_iterable(windows.values())), key=len)
        for _, same_length in groupby(by_length, len):
            while batch := list(islice(same_length, TEXTS_PER_BATCH)):
                vectors.update(zip(batch, self._embed(batch), strict=True))
        sums = [sum(vectors[window] for window in windows[text]) for text in texts]
        return unit(np.array(sums, np.float32).reshape(-1, self.width))

    def _windows(self, text: str) -> list[Tokens]:
        """The text itself if it fits, or else its opening followed by each part of the rest."""
        tokens = self.tokenize(text)
        if len(tokens) > MOST_TOKENS:
            raise UserError(
                f"'{text[:40]}...' has {len(tokens)} tokens, and the most is {MOST_TOKENS}: shorten it"
            )
        if len(tokens) <= self.positions:
            return [tuple(tokens)]
        opening = tokens[:OPENING]
        *rest, end = tokens[OPENING:]
        room = self.positions - OPENING - 1
        excess = len(rest) - room
        starts = np.linspace(0, excess, 1 + math.ceil(excess / room)).round().astype(int)
        return [(*opening, *rest[start : start + room], end) for start in starts]

    @torch.no_grad()
    def _embed(self, rows: list[Tokens]) -> np.ndarray:
        with torch.autocast(self.device.type, enabled=False):
            pooled = self.tower(input_ids=torch.tensor(rows, device=self.device)).pooler_output
            return F.normalize(self.projection(pooled), dim=-1).cpu().numpy()
