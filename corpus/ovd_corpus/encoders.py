"""What every text encoder offers. Importing this loads no model."""

from abc import ABC, abstractmethod
from collections.abc import Sequence

import numpy as np


class Encoder(ABC):
    width: int
    truncated = 0  # distinct texts so far that were longer than the tower's context

    @abstractmethod
    def encode(self, texts: Sequence[str]) -> np.ndarray:
        """Unit vectors, float32 [texts, width]."""

    def encode_groups(self, groups: Sequence[Sequence[str]]) -> list[np.ndarray]:
        """An array for each group of texts, all embedded together."""
        embeddings = self.encode([text for group in groups for text in group])
        return np.split(embeddings, np.cumsum([len(group) for group in groups])[:-1])
