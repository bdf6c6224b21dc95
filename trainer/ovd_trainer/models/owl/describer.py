"""How likely each describing word is to be true of a box, from its pixels and its patch's feature."""

import torch
from torch import Tensor, nn

from ovd_trainer.models.owl.crops import crop

SIDE = 16
PIXEL_WIDTH = 32
LOOKS = 4  # weighted means of the pixels
WIDTH = 128
DROPOUT = 0.5


class Describer(nn.Module):
    def __init__(self, feature_width: int, words: int) -> None:
        super().__init__()
        self.pixels = nn.Sequential(
            nn.Linear(3, PIXEL_WIDTH), nn.GELU(), nn.Linear(PIXEL_WIDTH, PIXEL_WIDTH), nn.GELU()
        )
        self.feature = nn.Sequential(nn.Dropout(DROPOUT), nn.Linear(feature_width, WIDTH), nn.GELU())
        self.wanted = nn.Linear(WIDTH, LOOKS * PIXEL_WIDTH)
        self.places = nn.Parameter(torch.zeros(LOOKS, SIDE * SIDE))
        self.words = nn.Sequential(
            nn.Linear(WIDTH + LOOKS * PIXEL_WIDTH, WIDTH), nn.GELU(), nn.Linear(WIDTH, words)
        )

    def forward(self, source: Tensor, boxes: Tensor, features: Tensor) -> Tensor:
        """float32 logits [images, boxes, words]."""
        pixels = self.pixels(crop(source, boxes, SIDE).flatten(2).mT)
        feature = self.feature(features.flatten(0, 1))
        weights = (self.wanted(feature).unflatten(1, (LOOKS, -1)) @ pixels.mT + self.places).softmax(dim=-1)
        looks = (weights @ pixels).flatten(1)
        return self.words(torch.cat([feature, looks], dim=1)).float().unflatten(0, boxes.shape[:2])
