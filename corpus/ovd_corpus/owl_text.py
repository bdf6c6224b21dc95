"""The text tower of OWL-ViT and OWLv2, which has only 16 positions but is given every word of a text."""

from collections.abc import Sequence
from itertools import groupby, islice
from pathlib import Path

import numpy as np
import torch
from torch.nn import functional as F
from transformers import CLIPTokenizer

from ovd_corpus.encoders import Encoder
from ovd_corpus.owl_files import load_owl, towers
from ovd_manifests.errors import UserError

MOST_TOKENS = 77  # CLIP's limit
TEXTS_PER_BATCH = 256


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
        tokens = {text: self.tokenize(text) for text in dict.fromkeys(texts)}
        for text, own in tokens.items():
            if len(own) > MOST_TOKENS:
                raise UserError(
                    f"'{text[:40]}...' has {len(own)} tokens, and the most is {MOST_TOKENS}: shorten it"
                )
        vectors: dict[str, np.ndarray] = {}
        # Texts of one length need no padding.
        by_length = sorted(tokens, key=lambda text: len(tokens[text]))
        for _, same_length in groupby(by_length, lambda text: len(tokens[text])):
            while batch := list(islice(same_length, TEXTS_PER_BATCH)):
                vectors.update(zip(batch, self._embed([tokens[text] for text in batch]), strict=True))
        return np.array([vectors[text] for text in texts], np.float32).reshape(-1, self.width)

    @torch.no_grad()
    def _embed(self, rows: list[list[int]]) -> np.ndarray:
        """In a text with more tokens than there are positions, some neighbours share one."""
        length = len(rows[0])
        positions = torch.linspace(0, min(length, self.positions) - 1, length).round().long()
        tokens = torch.tensor(rows, device=self.device)
        with torch.autocast(self.device.type, enabled=False):
            pooled = self.tower(input_ids=tokens, position_ids=positions[None].to(self.device)).pooler_output
            return F.normalize(self.projection(pooled), dim=-1).cpu().numpy()
