"""Free-text detection with a trained checkpoint."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from PIL import Image
from torch import Tensor

from ovd_corpus.hardware import default_device
from ovd_manifests.drawing import draw_boxes
from ovd_manifests.errors import UserError
from ovd_manifests.images import ImageError, decode_upright
from ovd_manifests.records import Box
from ovd_trainer.data.batches import pad_images
from ovd_trainer.data.views import plain_view
from ovd_trainer.inference.finding import find
from ovd_trainer.pretrained import open_model
from ovd_trainer.recipe import DEFAULT_THRESHOLD

Picture = Image.Image | str | os.PathLike[str]


class Detection(NamedTuple):
    query: str
    score: float
    bbox: Box  # x, y, width and height, in pixels of the upright image


class Detector:
    """`Detector(checkpoint).detect(image, queries)`. The checkpoint is a file or a training run's folder."""

    def __init__(
        self,
        checkpoint: str | os.PathLike[str],
        overrides: Sequence[str] | None = None,
        text_encoder: str | None = None,
    ) -> None:
        """`overrides` are as for `--set`. `text_encoder` says where the checkpoint's is, if it has moved."""
        saved = open_model(checkpoint)
        self.recipe = saved.recipe(list(overrides or ()))
        self.device = default_device()
        self.model = saved.model(self.recipe, saved.text(self.recipe, text_encoder))
        self.model.requires_grad_(False).to(self.device).eval()
        self._last_texts: dict[tuple[str, ...], Tensor] = {}

    def detect(
        self, image: Picture, queries: str | Sequence[str], threshold: float = DEFAULT_THRESHOLD
    ) -> list[Detection]:
        """What scores at least `threshold`, best first. A box may answer several queries."""
        names = clean_queries(queries)
        picture = open_picture(image)
        if names not in self._last_texts:
            texts = self.model.text.queries(names).to(self.device)
            self._last_texts = {names: texts}
        view = plain_view(*picture.size, self.recipe.test.short_side, self.recipe.test.max_side)
        images = pad_images([view.render(picture)])
        (found,) = find(self.model, images, [picture.size], self._last_texts[names], self.recipe)
        return [
            Detection(names[query], round(score, 4), (round(x, 2), round(y, 2), round(w, 2), round(h, 2)))
            for (x, y, w, h), score, query in zip(*(column.tolist() for column in found[:3]), strict=True)
            if score >= threshold
        ]

    @staticmethod
    def draw(image: Picture, detections: Sequence[Detection]) -> Image.Image:
        """A copy of the image with the boxes on it, the best on top."""
        ordered = sorted(detections, key=lambda each: each.score)
        boxes = [each.bbox for each in ordered]
        names = [each.query for each in ordered]
        return draw_boxes(open_picture(image), boxes, names, [each.score for each in ordered])


def clean_queries(queries: str | Sequence[str]) -> tuple[str, ...]:
    names = tuple(dict.fromkeys([queries] if isinstance(queries, str) else queries))
    if not names or not all(name.strip() for name in names):
        raise UserError("give at least one query, and no blank ones")
    return names


def open_picture(image: Picture) -> Image.Image:
    """A file is turned upright by its EXIF orientation. An open image is taken as it is."""
    if isinstance(image, Image.Image):
        return image if image.mode == "RGB" else image.convert("RGB")
    try:
        return decode_upright(Path(image).read_bytes())[0]
    except ImageError as error:
        raise UserError(f"{image}: {error}") from None
    except OSError as error:
        raise UserError(f"{image}: {error.strerror}") from None
