"""What the sampler needs from a captioner. A class of the user's own implements the same."""

from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np
import torch
from PIL import Image


class Request(NamedTuple):
    pixels: Any  # from `prepare`
    name: str
    opening: str  # how the answer must begin, such as " A cup"; empty for free syntax


class Decoding(Protocol):
    """Crops whose prompts have been read. Each call gives next-token logits, [rows, vocabulary]."""

    def restart(self) -> torch.Tensor:
        """Go back to the end of the prompts: a row for each crop."""

    def step(self, parents: np.ndarray, tokens: np.ndarray) -> torch.Tensor:
        """Make a new row from each parent, a row of the last call, and its token. Parents are sorted."""


class Captioner(Protocol):
    tokenizer: Any  # one of transformers'
    end_tokens: Sequence[int]
    max_crops: int | None  # how many `start` can take at once; None for any number

    def prepare(self, crop: Image.Image) -> Any:
        """A crop as the model takes it. Runs on a background thread."""

    def start(self, requests: Sequence[Request], rows: int, steps: int) -> Decoding:
        """Read the crops and prompts. Each crop will have at most `rows` rows, for `steps` steps."""
