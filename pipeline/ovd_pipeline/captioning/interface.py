"""What the sampler needs from a captioner."""

from collections.abc import Sequence
from typing import Protocol

import numpy as np
import torch
from PIL import Image


class Decoding(Protocol):
    """A batch of crops whose prompts have been read. Each call gives next-token logits, [rows, vocabulary]."""

    def restart(self) -> torch.Tensor:
        """Go back to the end of the prompts: a row for each crop."""

    def step(self, parents: np.ndarray, tokens: np.ndarray) -> torch.Tensor:
        """Make a new row from each parent, a row of the last call, and its token. Parents are sorted."""


class Captioner(Protocol):
    vocabulary: Sequence[str]  # each token's text; empty for special tokens
    end_tokens: Sequence[int]

    def prepare(self, crop: Image.Image) -> np.ndarray:
        """A crop's pixels as the model takes them. Runs on a background thread."""

    def start(self, pixels: Sequence[np.ndarray], openings: Sequence[str], rows: int, steps: int) -> Decoding:
        """Read the crops and prompts, with each answer begun. A crop will have at most `rows` rows."""

    def decode(self, tokens: list[int]) -> str: ...

    def release(self) -> None:
        """Free whatever memory is kept between batches."""
