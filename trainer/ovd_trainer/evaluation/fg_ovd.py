"""FG-OVD's protocol (Bianchi et al. 2024): each true text is asked for together with its false ones."""

from collections import defaultdict
from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor
from torchvision.ops import box_convert, box_iou, nms

from ovd_manifests.records import ImageRecord, ObjectRecord
from ovd_trainer.inference.finding import Found

OVERLAP = 0.5  # for a box to be an object's, and for two boxes to be one answer


def ask_in_groups(record: ImageRecord, find: Callable[[list[int]], Found]) -> tuple[Found, list[bool]]:
    """An image's detections, and for each true text whether the best one was right (top-1).

    `find` takes rows of the classes. Among one group's texts, a box may have only its best.
    """
    groups = defaultdict(list)
    for item in record.objects:
        groups[item.classes[0]].append(item)
    parts = [Found(np.zeros((0, 4), np.float32), np.zeros(0, np.float32), np.zeros(0, np.int64))]
    hits = []
    for true_row, objects in groups.items():
        false_rows = {row for item in objects for row in item.negative_classes} - {true_row}
        rows = [*sorted(false_rows), true_row]
        found = find(rows)
        kept = nms(_corners(found.boxes), torch.from_numpy(found.scores), OVERLAP).numpy()
        parts.append(Found(found.boxes[kept], found.scores[kept], np.array(rows)[found.queries[kept]]))
        hits.append(_best_is_right(found, len(rows) - 1, objects))
    boxes, scores, queries = (np.concatenate([part[column] for part in parts]) for column in range(3))
    order = np.argsort(-scores, kind="stable")
    return Found(boxes[order], scores[order], queries[order]), hits


def _best_is_right(found: Found, true_query: int, objects: list[ObjectRecord]) -> bool:
    """A tie with a false text is a miss."""
    if not len(found.scores) or (found.queries[found.scores == found.scores[0]] != true_query).any():
        return False
    truth = _corners(np.array([item.bbox for item in objects]))
    return bool(box_iou(_corners(found.boxes[:1]), truth).max() >= OVERLAP)


def _corners(boxes: np.ndarray) -> Tensor:
    return box_convert(torch.from_numpy(boxes).float(), "xywh", "xyxy")
