"""How likely each describing word is to be true of a box, from its pixels and its patch's feature."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from ovd_trainer.models.base import full_precision
from ovd_trainer.models.owl.crops import crop

SIDE = 16
PIXEL_WIDTH = 32
SPARE_VOTES = 8  # for pixels that suggest no word
SATURATION = 3.0  # colours differ far less than brightnesses do, so they are exaggerated
DROPOUT = 0.5
FEATURE_RATE = 0.3  # a feature has many numbers, and is quickly overfitted
EVIDENCE_WEIGHT = 0.5  # beside the pretrained model's own reading of a phrase, which has a weight of 1


class Describer(nn.Module):
    """Each pixel votes for a word. A word's logit grows with its share of the votes."""

    usual: Tensor

    def __init__(self, feature_width: int, shares: Sequence[float]) -> None:
        """`shares` says, for each word, of how many of the described objects it is true."""
        super().__init__()
        self.words = len(shares)
        self.votes = nn.Sequential(
            nn.Linear(3, PIXEL_WIDTH),
            nn.GELU(),
            nn.Linear(PIXEL_WIDTH, PIXEL_WIDTH),
            nn.GELU(),
            nn.Linear(PIXEL_WIDTH, self.words + SPARE_VOTES),
        )
        squares = torch.linspace(-1, 1, SIDE).square()
        # Pixels near the centre count most at first.
        self.places = nn.Parameter(-2 * (squares[:, None] + squares).flatten())
        self.vote_weights = nn.Parameter(torch.full((self.words,), 1.5))
        self.drop = nn.Dropout(DROPOUT)
        self.feature = nn.Linear(feature_width, self.words)
        nn.init.zeros_(self.feature.weight)
        # People ask for rare words more often than they are true, so rarity counts only half against a word.
        own = torch.tensor(shares)
        self.register_buffer("usual", (own * own.mean()).sqrt(), persistent=False)

    def forward(self, source: Tensor, boxes: Tensor, features: Tensor) -> Tensor:
        """float32 logits [images, boxes, words]."""
        pixels = crop(source, boxes, SIDE).flatten(2).mT
        grey = pixels.mean(dim=-1, keepdim=True)
        votes = self.votes(grey + SATURATION * (pixels - grey))
        with full_precision(votes):
            shares = self.places.softmax(dim=0) @ votes.float().softmax(dim=-1)
            # This is 0 at a quarter of the votes.
            from_pixels = (4 * (shares[:, : self.words] + 0.01)).log().unflatten(0, boxes.shape[:2])
            return self.vote_weights * from_pixels + FEATURE_RATE * self.feature(self.drop(features.float()))

    def evidence(self, source: Tensor, boxes: Tensor, features: Tensor) -> Tensor:
        """What each word adds to a query's logit: nothing where it is as likely as usual."""
        chances = nn.functional.logsigmoid(self(source, boxes, features))
        return EVIDENCE_WEIGHT * (chances - self.usual.log())
