"""Cutting a large picture into overlapping tiles, and joining what was found in them."""

import math
from collections.abc import Sequence

import numpy as np
import torch
from scipy.sparse.csgraph import connected_components
from torchvision.ops import batched_nms

from ovd_manifests.errors import UserError
from ovd_trainer.inference.finding import Found
from ovd_trainer.inference.overlaps import corners, share_inside

Region = tuple[int, int, int, int]  # left, top, right and bottom

MOST_TILES = 1000  # of one picture
OVERLAP = 0.2  # of a tile's side, at least
EDGE = 0.01  # of a tile's side: a box that comes this near to a cut was probably cut
SAME_OBJECT = 0.5  # IoU
COVERED = 0.6  # a cut box that lies this much within a whole one is a part of it
TOUCHING = 0.2  # two cut boxes from different tiles are one object if either lies this much in the other


def cut_regions(size: tuple[int, int], tile: int | None) -> list[Region]:
    """The whole picture, which shows the large objects, and then its tiles if it is larger than one."""
    whole = (0, 0, *size)
    if tile is None or max(size) <= tile:
        return [whole]
    columns, rows = (_spans(side, tile) for side in size)
    if len(columns) * len(rows) > MOST_TILES:
        raise UserError(
            f"tiles of {tile} pixels would cut a picture of {size[0]} x {size[1]} into "
            f"{len(columns) * len(rows):,}, and the limit is {MOST_TILES:,}: choose larger ones"
        )
    return [whole, *((left, top, right, bottom) for top, bottom in rows for left, right in columns)]


def join_regions(regions: Sequence[Region], parts: Sequence[Found]) -> Found:
    """One set of detections from those of `cut_regions`, each in its own region's pixels."""
    pairs = list(zip(regions, parts, strict=True))
    found = Found(
        np.concatenate([part.boxes + np.array([*region[:2], 0, 0], np.float32) for region, part in pairs]),
        np.concatenate([part.scores for part in parts]),
        np.concatenate([part.queries for part in parts]),
    )
    is_cut = np.concatenate([_reaches_a_cut(part.boxes, region, regions[0]) for region, part in pairs])
    tiles = np.repeat(np.arange(len(parts)), [len(part.scores) for part in parts])
    whole = found.take(~is_cut)
    joined = [whole]
    for query in np.unique(found.queries[is_cut]):
        rows = np.flatnonzero(is_cut & (found.queries == query))
        inside = share_inside(found.boxes[rows], whole.boxes[whole.queries == query])
        rows = rows[inside.max(axis=1, initial=0) < COVERED]
        if len(rows):
            joined.append(_mended(found.take(rows), tiles[rows]))
    boxes, scores, queries = (np.concatenate([each[column] for each in joined]) for column in range(3))
    return _best_first(Found(boxes, scores, queries))


def _spans(side: int, tile: int) -> list[tuple[int, int]]:
    count = 1 + math.ceil(max(0, side - tile) / (tile * (1 - OVERLAP)))
    starts = np.linspace(0, max(0, side - tile), count).round().astype(int).tolist()
    return [(start, min(side, start + tile)) for start in starts]


def _reaches_a_cut(boxes: np.ndarray, region: Region, picture: Region) -> np.ndarray:
    width = region[2] - region[0]
    height = region[3] - region[1]
    gaps = np.abs(corners(boxes) - (0, 0, width, height))
    return ((gaps <= EDGE * max(width, height)) & np.not_equal(region, picture)).any(axis=1)


def _mended(pieces: Found, tiles: np.ndarray) -> Found:
    """A box around each group of pieces of one object, with the best of their scores."""
    touching = (share_inside(pieces.boxes, pieces.boxes) >= TOUCHING) & (tiles[:, None] != tiles)
    count, groups = connected_components(touching, directed=False)
    members = [groups == group for group in range(count)]
    ends = corners(pieces.boxes)
    starts = np.array([ends[rows, :2].min(axis=0) for rows in members])
    stops = np.array([ends[rows, 2:].max(axis=0) for rows in members])
    scores = np.array([pieces.scores[rows].max() for rows in members])
    return Found(np.hstack([starts, stops - starts]), scores, pieces.queries[:count])


def _best_first(found: Found) -> Found:
    """Without the repeats that overlapping tiles give."""
    tensors = map(torch.from_numpy, (corners(found.boxes), found.scores, found.queries))
    return found.take(batched_nms(*tensors, SAME_OBJECT).numpy())
