"""One run of `export --format onnx`: trace, check, and only then write."""

from collections.abc import Sequence
from dataclasses import replace

import skimage.data
import torch
from msgspec import structs
from PIL import Image

from ovd_trainer.inference.detector import Detector
from ovd_trainer.inference.export.check import Agreement, check, open_session, without_thresholds
from ovd_trainer.inference.export.graph import Graph, query_rows
from ovd_trainer.inference.export.onnx_model import build_in, trace
from ovd_trainer.inference.search import MOST_DETECTIONS, Search


@torch.no_grad()
def checked_onnx(
    detector: Detector, search: Search, takes_queries: bool, pictures: Sequence[Image.Image]
) -> tuple[bytes, Agreement]:
    """It is checked on these pictures, and on a wide and a tall photograph."""
    calibration = detector.calibration
    search = _in_one_pass(search)
    tall = skimage.data.astronaut()[:, 60:380]
    pictures = [*pictures, Image.fromarray(skimage.data.coffee()), Image.fromarray(tall)]
    rows = query_rows(search, calibration)
    model = trace(Graph(search, calibration), rows, search.recipe.test)
    data = model.SerializeToString()
    lenient = without_thresholds(search)
    agreement = check(open_session(data), lenient, pictures, queries=query_rows(lenient, calibration).numpy())
    if not takes_queries:
        build_in(model, rows, search.queries)
        data = model.SerializeToString()
        check(open_session(data), search, pictures[:1])
    return data, agreement


def _in_one_pass(search: Search) -> Search:
    """A graph cannot look again at a crowded picture, so it starts with the higher limit."""
    if search.is_limit_set:
        return search
    test = structs.replace(search.recipe.test, detections=max(search.recipe.test.detections, MOST_DETECTIONS))
    return replace(search, recipe=structs.replace(search.recipe, test=test), is_limit_set=True)
