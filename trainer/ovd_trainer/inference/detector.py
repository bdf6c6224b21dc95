"""Detection from Python."""

import os
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, overload

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from ovd_corpus.hardware import default_device
from ovd_manifests.errors import UserError
from ovd_trainer.inference.asking import check_options, clean_queries
from ovd_trainer.inference.export.graph import query_rows
from ovd_trainer.inference.pictures import Picture, every_picture, is_one_picture, open_picture
from ovd_trainer.inference.result import Detection, Result, draw_detections
from ovd_trainer.inference.rule import build_rule
from ovd_trainer.inference.search import Search
from ovd_trainer.pretrained import open_model

__all__ = ["Detection", "Detector", "Result"]

Queries = str | Sequence[str] | None


class Detector:
    """`Detector(model).detect(image, queries)`, for a run's folder, a checkpoint or a Hub repository."""

    def __init__(
        self,
        checkpoint: str | os.PathLike[str],
        overrides: Sequence[str] | None = None,
        text_encoder: str | None = None,
        device: str | torch.device | None = None,
    ) -> None:
        """`overrides` are as for `--set`. `text_encoder` says where the checkpoint's is, if it has moved."""
        self.saved = open_model(checkpoint)
        self.recipe = self.saved.recipe(list(overrides or ()))
        # The overrides name a limit, even the stored one, if they undo another that is put before them.
        limit = self.recipe.test.detections
        probed = self.saved.recipe([f"test.detections={limit + 1}", *(overrides or ())])
        self._is_limit_set = probed.test.detections == limit
        self.calibration = self.saved.header.calibration
        self.device = torch.device(device or default_device())
        self.model = self.saved.model(self.recipe, self.saved.text(self.recipe, text_encoder))
        self.model.requires_grad_(False).to(self.device).eval()
        self._last_texts: dict[tuple[str, ...], Tensor] = {}

    @property
    def classes(self) -> list[str]:
        """The trained classes, which are looked for when there are no queries."""
        return list(self.calibration.labels()) or self.saved.header.class_names

    @overload
    def detect(
        self,
        image: list[Any] | tuple[Any, ...],
        queries: Queries = None,
        threshold: float | None = None,
        *,
        tile: int | None = None,
        one_label: bool | None = None,
    ) -> list[Result]: ...

    @overload
    def detect(
        self,
        image: Picture,
        queries: Queries = None,
        threshold: float | None = None,
        *,
        tile: int | None = None,
        one_label: bool | None = None,
    ) -> Result: ...

    def detect(
        self,
        image: Any,
        queries: Queries = None,
        threshold: float | None = None,
        *,
        tile: int | None = None,
        one_label: bool | None = None,
    ) -> Result | list[Result]:
        """An image's detections, best first, or a list of results for a list or batch of images."""
        search = self.search(queries, threshold, tile, one_label)
        if is_one_picture(image):
            (result,) = _results(search, [open_picture(image)])
            return result
        return list(_results(search, map(open_picture, image)))

    def stream(
        self,
        source: Picture | Iterable[Picture],
        queries: Queries = None,
        threshold: float | None = None,
        *,
        tile: int | None = None,
        one_label: bool | None = None,
    ) -> Iterator[Result]:
        """A result for each frame of a video, or each image of a folder or iterable, in constant memory."""
        return _results(self.search(queries, threshold, tile, one_label), every_picture(source))

    def search(
        self,
        queries: Queries = None,
        threshold: float | None = None,
        tile: int | None = None,
        one_label: bool | None = None,
    ) -> Search:
        """`threshold` replaces the stored ones. `tile` is the side of the tiles of a large picture.

        An object gets one label among trained classes that exclude each other. With `one_label` true it gets
        one among all the queries, and with it false as many as pass the threshold.
        """
        check_options(threshold, tile)
        if queries is None:
            if not self.classes:
                raise UserError(f"{self.saved.url} has no trained classes: say what to find, with --query")
            queries = self.classes
            if one_label is None and not self.calibration.class_sets:  # ovdkit 0.2 stored only the names
                one_label = True
        names = clean_queries(queries)
        if names not in self._last_texts:
            self._last_texts = {names: self.model.text.queries(names).to(self.device)}
        rule = build_rule(self.model, names, self.calibration, threshold, one_label)
        return Search(self.model, self.recipe, names, self._last_texts[names], rule, tile, self._is_limit_set)

    def onnx_queries(self, queries: Queries = None, threshold: float | None = None) -> np.ndarray:
        """The `queries` input of this model's ONNX export: a row for each, which depends on no other."""
        return query_rows(self.search(queries, threshold), self.calibration).numpy()

    @staticmethod
    def draw(image: Picture, detections: Sequence[Detection]) -> Image.Image:
        """A copy of the image with the boxes on it, the best on top."""
        queries = detections.queries if isinstance(detections, Result) else ()
        return draw_detections(open_picture(image), detections, queries)


def _results(search: Search, pictures: Iterable[Image.Image]) -> Iterator[Result]:
    for picture, detections in search.run((each, each) for each in pictures):
        yield Result(detections, picture, search.queries)
