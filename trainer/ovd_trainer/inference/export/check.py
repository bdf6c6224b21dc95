"""Running an exported model under onnxruntime, and holding it to PyTorch."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import onnxruntime
import torch
from PIL import Image

from ovd_manifests.errors import UserError
from ovd_trainer.inference.result import Result
from ovd_trainer.inference.search import Search

COMPARED = 20  # of the best detections in a picture
# Each runtime rounds resized pixels in its own way, which can tip the choice between two similar boxes.
LEAST_AGREEING = 0.8
MOST_SCORE_ERROR = 0.02
MOST_BOX_ERROR = 0.01  # of the picture's longer side


class Agreement(NamedTuple):
    agreeing: int
    compared: int


def open_session(model: bytes) -> Any:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    return onnxruntime.InferenceSession(model, options, providers=["CPUExecutionProvider"])


def without_thresholds(search: Search) -> Search:
    """So that there are detections to compare, even in a picture with none of the things asked for."""
    return replace(search, rule=search.rule._replace(thresholds=np.zeros_like(search.rule.thresholds)))


def check(session: Any, search: Search, pictures: Sequence[Image.Image], **inputs: np.ndarray) -> Agreement:
    """Each runtime's best detections must be among the other's."""
    twins = []
    for picture, detections in search.run((each, each) for each in pictures):
        result = Result(detections, picture, search.queries)
        expected = (result.xyxy, result.scores, result.class_ids)
        found = session.run(None, {"image": np.asarray(picture), **inputs})
        for one, other in ((expected, found), (found, expected)):
            twins += _have_twins(one, other, search.rule.thresholds, max(picture.size))
    if sum(twins) < LEAST_AGREEING * len(twins):
        raise UserError(
            f"onnxruntime and PyTorch agree on only {sum(twins)} of {len(twins)} detections, "
            "so nothing was written. Newer versions of onnxscript and onnxruntime may help"
        )
    return Agreement(sum(twins), len(twins))


def _have_twins(one: Sequence[Any], other: Sequence[Any], thresholds: np.ndarray, side: int) -> list[bool]:
    """A detection that barely passes its threshold need not have one."""
    boxes, scores, labels = (column[:COMPARED] for column in one)
    other_boxes, other_scores, other_labels = other
    are_alike = (
        (labels[:, None] == other_labels)
        & (np.abs(scores[:, None] - other_scores) <= MOST_SCORE_ERROR)
        & (np.abs(boxes[:, None] - other_boxes).max(axis=-1) <= MOST_BOX_ERROR * side)
    )
    is_borderline = (thresholds[labels] > 0) & (scores < thresholds[labels] + MOST_SCORE_ERROR)
    return are_alike.any(axis=1)[~is_borderline].tolist()
