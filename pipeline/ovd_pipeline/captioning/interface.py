"""The two seams of captioning.

A job knows only a `Writer`: crops in, texts out. One kind of writer drives a `Captioner`, which gives
next-token logits, and which a class of the user's own implements. The other talks to a server.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol, runtime_checkable

import numpy as np
import torch
from PIL import Image


class Crop(NamedTuple):
    key: str  # identifies the object, and so seeds its samples
    name: str
    pixels: Any  # from the writer's `prepare`
    steering: torch.Tensor | None = None  # [tokens]: how much `select=clip` favours each
    area: float = math.inf  # of the object's box, in pixels


class Texts(NamedTuple):
    captions: list[str]  # up to `captions_per_object`; with `select`, all the candidates
    descriptions: list[str]
    negatives: list[str]


class Writer(Protocol):
    answers_questions: bool

    def has_work(self, crop: Crop) -> bool:
        """Whether the object gets captions or questions. Its pixels are not needed yet."""

    def prepare(self, crop: Image.Image) -> Any:
        """Runs on a background thread."""

    def write(self, crops: Sequence[Crop]) -> list[Texts]: ...


class Turn(NamedTuple):
    """A question about a crop, and the beginning of its answer."""

    crop: int  # its place in the batch
    prompt: str
    opening: str


class Request(NamedTuple):
    pixels: Any  # from `prepare`
    name: str
    opening: str  # how the answer must begin, such as " A cup"; empty for free syntax


class Decoding(Protocol):
    """Crops whose prompts have been read. Each call gives next-token logits, [rows, tokens]."""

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


@runtime_checkable
class Answering(Protocol):
    """A captioner that has this too gives descriptions."""

    def ask(self, turns: Sequence[Turn]) -> torch.Tensor:
        """Next-token logits, [turns, tokens], for crops of the last `start`. Turns are sorted by crop."""
