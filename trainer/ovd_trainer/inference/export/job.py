"""One run of `export --format onnx`: trace, check, and only then write."""

from collections.abc import Sequence

import skimage.data
import torch
from PIL import Image

from ovd_trainer.inference.detector import Detector
from ovd_trainer.inference.export.check import Agreement, check, open_session, without_thresholds
from ovd_trainer.inference.export.graph import Graph, query_rows
from ovd_trainer.inference.export.onnx_model import build_in, trace
from ovd_trainer.inference.search import Search


@torch.no_grad()
def checked_onnx(
    detector: Detector, search: Search, takes_queries: bool, pictures: Sequence[Image.Image]
) -> tuple[bytes, Agreement]:
    """It is checked on these pictures, and on a wide and a tall photograph."""
    calibration = detector.calibration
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
