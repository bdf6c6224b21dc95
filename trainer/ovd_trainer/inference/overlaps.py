"""How boxes overlap. All are rows of x, y, width and height."""

import numpy as np

_TINY = 1e-9


def corners(boxes: np.ndarray) -> np.ndarray:
    return np.concatenate([boxes[:, :2], boxes[:, :2] + boxes[:, 2:]], axis=1)


def iou(boxes: np.ndarray, others: np.ndarray) -> np.ndarray:
    """[boxes, others]: intersection over union."""
    common = _intersections(boxes, others)
    return common / (_areas(boxes)[:, None] + _areas(others) - common).clip(min=_TINY)


def share_inside(boxes: np.ndarray, others: np.ndarray) -> np.ndarray:
    """[boxes, others]: how much of each box lies inside each other one."""
    return _intersections(boxes, others) / _areas(boxes)[:, None].clip(min=_TINY)


def survivors(clashes: np.ndarray) -> np.ndarray:
    """Given which pairs of boxes clash, best box first: whether each clashes with no better survivor."""
    later = np.triu(clashes, 1)
    kept = np.ones(len(clashes), bool)
    for row in np.flatnonzero(later.any(axis=1)):
        if kept[row]:
            kept &= ~later[row]
    return kept


def _areas(boxes: np.ndarray) -> np.ndarray:
    return boxes[:, 2] * boxes[:, 3]


def _intersections(boxes: np.ndarray, others: np.ndarray) -> np.ndarray:
    left, top, right, bottom = corners(boxes).T[:, :, None]
    other_left, other_top, other_right, other_bottom = corners(others).T
    width = np.minimum(right, other_right) - np.maximum(left, other_left)
    height = np.minimum(bottom, other_bottom) - np.maximum(top, other_top)
    return width.clip(min=0) * height.clip(min=0)
