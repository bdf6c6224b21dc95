"""CLIP's text tower, run without padding and with shared beginnings computed once.

The tower is causal, so a token's state depends only on the tokens before it. Sorted texts are therefore
packed into rows of prefix trees, each token masked to its ancestors, which gives exactly open_clip's result.
"""

from collections.abc import Iterator, Sequence
from functools import lru_cache
from typing import NamedTuple

import numpy as np
import torch
from open_clip import SimpleTokenizer
from open_clip.model import _build_text_tower
from open_clip.transformer import TextTransformer
from safetensors import safe_open

from ovd_corpus.clip_files import WEIGHTS, clip_config, clip_folder
from ovd_corpus.encoders import Encoder
from ovd_corpus.hardware import Precision, default_device, fastest_dtype

ROW_LENGTH = 96  # longer rows share more and waste less, but attention grows with the square
WORDS_REMEMBERED = 1 << 17
ROWS_PER_BATCH = {"cpu": 8, "mps": 64, "cuda": 512}


class Row(NamedTuple):
    tokens: list[int]  # a prefix tree, depth first
    depths: list[int]  # each token's position in its texts
    ends: list[int]  # where each text's last token is


class TextEncoder(Encoder):
    def __init__(self, tower: TextTransformer, dtype: torch.dtype = torch.float32) -> None:
        """It takes the tower over."""
        self.tower = tower.eval().requires_grad_(False)
        for block in tower.transformer.resblocks:  # the residual stream and the norms stay in float32
            block.attn.to(dtype)
            block.mlp.to(dtype)
        self.tokenizer = SimpleTokenizer()
        self._word_tokens = lru_cache(WORDS_REMEMBERED)(self.tokenizer.encode)
        self.width = tower.output_dim

    @classmethod
    def load(
        cls,
        name: str,
        revision: str | None = None,
        device: torch.device | None = None,
        precision: Precision = "auto",
    ) -> "TextEncoder":
        """Read only the text tower of a CLIP (see `clip_files.clip_folder`)."""
        folder = clip_folder(name, revision)
        device = device or default_device()
        config = clip_config(folder)["model_cfg"]
        with torch.device("meta"):
            tower = _build_text_tower(
                config["embed_dim"], config["text_cfg"], config.get("quick_gelu", False)
            )
        with safe_open(folder / WEIGHTS, "pt") as file:
            prefix = "text." if "text.positional_embedding" in set(file.keys()) else ""
            tower.load_state_dict(
                {key: file.get_tensor(prefix + key) for key in tower.state_dict()}, assign=True
            )
        tower.attn_mask = None  # each batch brings its own
        return cls(tower.to(device, torch.float32), fastest_dtype(device, precision))

    def encode(self, texts: Sequence[str]) -> np.ndarray:
        tokens = {text: self._tokenize(text) for text in set(texts)}
        sequences = sorted(set(tokens.values()))
        rows = list(pack(sequences, max(ROW_LENGTH, self.tower.context_length)))
        if not rows:
            return np.zeros((0, self.width), np.float32)
        step = ROWS_PER_BATCH[self.tower.positional_embedding.device.type]
        embeddings = torch.cat(
            [self._embed(rows[start : start + step]) for start in range(0, len(rows), step)]
        )
        position = {sequence: index for index, sequence in enumerate(sequences)}
        return embeddings.cpu().numpy()[[position[tokens[text]] for text in texts]]

    def tokens_of(self, text: str) -> list[int]:
        """open_clip's repair of a text takes longer than a GPU's embedding. Plain words need it only once."""
        if text.isascii() and text.isprintable() and "&" not in text:
            return [token for word in text.split() for token in self._word_tokens(word)]
        return self.tokenizer.encode(text)

    def _tokenize(self, text: str) -> tuple[int, ...]:
        body = self.tokens_of(text)
        room = self.tower.context_length - 2
        self.truncated += len(body) > room
        return (self.tokenizer.sot_token_id, *body[:room], self.tokenizer.eot_token_id)

    @torch.no_grad()
    def _embed(self, rows: list[Row]) -> torch.Tensor:
        tower = self.tower
        length = max(len(row.tokens) for row in rows)
        device = tower.positional_embedding.device
        dtype = tower.transformer.get_cast_dtype()
        padded = np.zeros((2, len(rows), length), np.int64)
        for index, row in enumerate(rows):
            padded[:, index, : len(row.tokens)] = row.tokens, row.depths
        tokens, depths = torch.from_numpy(padded).to(device)
        ends = torch.tensor([index * length + end for index, row in enumerate(rows) for end in row.ends])
        states = tower.token_embedding(tokens) + tower.positional_embedding[depths]
        mask = ancestor_mask(depths)[:, None]
        with torch.autocast(device.type, dtype, enabled=dtype != torch.float32):
            states = tower.transformer(states, attn_mask=mask)
        pooled = tower.ln_final(states.flatten(0, 1)[ends.to(device)])
        return torch.nn.functional.normalize(pooled @ tower.text_projection, dim=-1)


def pack(sequences: Sequence[tuple[int, ...]], row_length: int) -> Iterator[Row]:
    """Lay sorted, distinct token sequences into rows, storing what each shares with the last only once."""
    row = Row([], [], [])
    previous: tuple[int, ...] = ()
    for sequence in sequences:
        shared = 0
        while shared < len(previous) and previous[shared] == sequence[shared]:
            shared += 1
        if len(row.tokens) + len(sequence) - shared > row_length:
            yield row
            row = Row([], [], [])
            shared = 0
        row.tokens.extend(sequence[shared:])
        row.depths.extend(range(shared, len(sequence)))
        row.ends.append(len(row.tokens) - 1)
        previous = sequence
    if row.ends:
        yield row


def ancestor_mask(depths: torch.Tensor) -> torch.Tensor:
    """For trees stored depth first, [rows, i, j]: whether token j is token i or one of its ancestors."""
    length = depths.shape[1]
    place = torch.arange(length, device=depths.device)
    later = place[:, None] > place[None, :]
    outside = later & (depths[:, :, None] <= depths[:, None, :])
    subtree_end = torch.where(outside, place[:, None], length).amin(dim=1)
    return (place[:, None] >= place[None, :]) & (place[:, None] < subtree_end[:, None, :])
