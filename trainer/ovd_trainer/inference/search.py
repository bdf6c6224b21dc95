"""One question put to a model, for a stream of pictures: in batches, in order, and in constant memory."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import Any, NamedTuple, TypeVar

import numpy as np
from PIL import Image
from torch import Tensor

from ovd_trainer.data.batches import Images, pad_images
from ovd_trainer.data.views import plain_view
from ovd_trainer.inference.ahead import ahead
from ovd_trainer.inference.finding import Found, find
from ovd_trainer.inference.result import Detection, as_detections
from ovd_trainer.inference.rule import Rule
from ovd_trainer.inference.tiling import Region, cut_regions, join_regions
from ovd_trainer.models.base import DetectionModel
from ovd_trainer.recipe import Recipe

T = TypeVar("T")
BATCHES_IN_WINDOW = 2
MOST_DETECTIONS = 1000  # in a picture or tile that has more objects than the recipe's `test.detections`


class _Piece(NamedTuple):
    """A picture or one of its tiles. An item with no picture is a single piece with no region."""

    item: Any
    picture: Image.Image | None
    region: Region | None
    is_last: bool
    pixels: np.ndarray | None = None  # at the size that the model takes


@dataclass
class Search:
    model: DetectionModel
    recipe: Recipe
    queries: tuple[str, ...]
    texts: Tensor
    rule: Rule
    tile: int | None = None
    is_limit_set: bool = False  # the user has chosen `test.detections`

    @property
    def window(self) -> int:
        """How many pieces are sorted into batches at a time."""
        return BATCHES_IN_WINDOW * self.recipe.run.micro_batch

    def run(self, items: Iterable[tuple[T, Image.Image | None]]) -> Iterator[tuple[T, list[Detection]]]:
        """Each item with the detections in its picture, or with none if it has no picture."""
        # On a processor, resizing in other threads would only take cores away from the model.
        pieces = ahead(self._render, self._cut(items), 0 if self.texts.is_cpu else self.window)
        regions: list[Region] = []
        parts: list[Found] = []
        while window := list(islice(pieces, self.window)):
            found = self._find(window)
            for number, piece in enumerate(window):
                if piece.region:
                    regions.append(piece.region)
                    parts.append(self.rule.apply(found[number]))
                if piece.is_last:
                    yield piece.item, self._joined(regions, parts)
                    regions = []
                    parts = []

    def _cut(self, items: Iterable[tuple[T, Image.Image | None]]) -> Iterator[_Piece]:
        for item, picture in items:
            regions: Sequence[Region | None] = cut_regions(picture.size, self.tile) if picture else [None]
            for number, region in enumerate(regions, 1):
                yield _Piece(item, picture, region, number == len(regions))

    def _render(self, piece: _Piece) -> _Piece:
        if piece.picture is None or piece.region is None:
            return piece
        view = plain_view(*_size(piece.region), self.recipe.test.short_side, self.recipe.test.max_side)
        return piece._replace(picture=None, pixels=view._replace(region=piece.region).render(piece.picture))

    def _find(self, window: list[_Piece]) -> dict[int, Found]:
        """Only pieces of one size share a batch, since padding would change their detections."""
        by_shape = defaultdict(list)
        for number, piece in enumerate(window):
            if piece.region and piece.pixels is not None:
                by_shape[piece.pixels.shape].append((number, piece.pixels, _size(piece.region)))
        found: dict[int, Found] = {}
        most = self.recipe.run.micro_batch
        for alike in by_shape.values():
            for first in range(0, len(alike), most):
                numbers, pixels, sizes = zip(*alike[first : first + most], strict=True)
                found.update(zip(numbers, self._find_all(pad_images(pixels), sizes), strict=True))
        return found

    def _find_all(self, images: Images, sizes: Sequence[tuple[int, int]]) -> Iterator[Found]:
        """A picture is looked at again if the recipe's limit may have cut off confident detections."""
        limit = self.recipe.test.detections
        confident = max(self.rule.thresholds.min(), self.model.free_text_threshold)
        for number, found in enumerate(find(self.model, images, sizes, self.texts, self.recipe)):
            is_full = len(found.scores) == limit and found.scores[-1] >= confident
            if is_full and limit < MOST_DETECTIONS and not self.is_limit_set:
                alone = Images(images.pixels[number, None], images.sizes[number, None])
                (found,) = find(
                    self.model, alone, [sizes[number]], self.texts, self.recipe, limit=MOST_DETECTIONS
                )
            yield found

    def _joined(self, regions: list[Region], parts: list[Found]) -> list[Detection]:
        if not parts:
            return []
        found = parts[0] if len(parts) == 1 else self.rule.without_rivals(join_regions(regions, parts))
        return as_detections(found, self.queries)


def _size(region: Region) -> tuple[int, int]:
    return region[2] - region[0], region[3] - region[1]
