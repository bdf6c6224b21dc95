"""The attention that `shared_prompt` registers with transformers: a row sees part of its own crop's cache.

Rows are sorted by crop. The plain form lays them on a grid of crops and lanes for torch's attention. On a
GPU a Triton kernel needs no grid, and reads only the part of each cache that is in use.
"""

from functools import partial
from importlib.util import find_spec
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from transformers import AttentionInterface

from ovd_corpus.fast_paths import TOLERANCES, TRITON_KERNELS, FastPaths

if find_spec("triton"):
    from ovd_pipeline.captioning.tree_kernel import attend_to_spans

ATTENTION = "ovdkit_shared_prompt"
FUSED = nn.functional.scaled_dot_product_attention


class Grid(NamedTuple):
    owners: Tensor  # [rows]: its crop
    columns: Tensor  # [rows]: where its key and value go in the crop's cache
    lanes: Tensor  # [rows]: its place among that crop's rows
    rows: Tensor  # [crops that have rows, lanes]: the row in each place; any row where the place is empty
    live: Tensor | None  # those crops, if not all from the first


class Spans(NamedTuple):
    owners: Tensor
    columns: Tensor
    spans: Tensor  # [crops, (first row, rows, columns in use)]


def on_a_grid(
    owners: np.ndarray, columns: np.ndarray, visible: Tensor, groups: int, dtype: torch.dtype
) -> tuple[Grid, Tensor]:
    """The layout and its mask, from what each row sees, bool [rows, columns]. `groups` share a key head."""
    lanes = places_among(owners)
    live, places = np.unique(owners, return_inverse=True)
    rows = np.zeros((len(live), lanes.max() + 1), np.int64)
    rows[places, lanes] = np.arange(len(owners))
    move = partial(torch.as_tensor, device=visible.device)
    gapped = move(live) if len(live) <= live[-1] else None
    grid = Grid(move(owners), move(columns), move(lanes), move(rows), gapped)
    mask = torch.zeros_like(visible, dtype=dtype).masked_fill_(~visible, -torch.inf)
    return grid, mask[grid.rows.repeat_interleave(groups, dim=1)][:, None]


def in_spans(owners: np.ndarray, columns: np.ndarray, visible: Tensor) -> tuple[Spans, Tensor]:
    arrays = (owners, columns, spans_of(owners, columns, owners[-1] + 1))
    return Spans(*(torch.as_tensor(each, device=visible.device) for each in arrays)), visible[:, None, None]


def spans_of(owners: np.ndarray, columns: np.ndarray, crops: int) -> np.ndarray:
    counts = np.bincount(owners, minlength=crops)
    ends = counts.cumsum()
    return np.stack([ends - counts, counts, np.where(counts, columns[ends - 1] + 1, 0)], axis=1)


def places_among(owners: np.ndarray) -> np.ndarray:
    """Each row's place among those of its owner; owners are sorted."""
    return np.arange(len(owners)) - np.searchsorted(owners, owners)


def tree_attention(
    module: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor,
    *,
    scaling: float,
    layout: Grid | Spans,
    **_: Any,
) -> tuple[Tensor, None]:
    """Takes [rows, heads, 1, size] and gives [rows, 1, heads, size], as transformers expects."""
    module.tree_keys[layout.owners, :, layout.columns] = key[:, :, 0]
    module.tree_values[layout.owners, :, layout.columns] = value[:, :, 0]
    if isinstance(layout, Spans):
        caches = module.tree_keys, module.tree_values
        return attend_to_spans(query[:, :, 0] * scaling, *caches, mask[:, 0, 0], layout.spans)[:, None], None
    crops, lanes = layout.rows.shape
    _rows, key_heads, _one, size = key.shape
    # Query heads that share a key head become extra queries, so that keys are never repeated.
    queries = query[layout.rows].view(crops, lanes, key_heads, -1, size).transpose(1, 2).flatten(2, 3)
    live = slice(crops) if layout.live is None else layout.live
    places = layout.owners if layout.live is None else torch.searchsorted(layout.live, layout.owners)
    keys = module.tree_keys[live, :, : mask.shape[-1]]
    values = module.tree_values[live, :, : mask.shape[-1]]
    mixed = module.attend(queries, keys, values, mask, scale=scaling)
    return mixed.unflatten(2, (lanes, -1))[places, :, layout.lanes].flatten(1, 2)[:, None], None


AttentionInterface.register(ATTENTION, tree_attention)


def prove_kernel(paths: FastPaths, like: Tensor, key_heads: int, groups: int, size: int) -> bool:
    """On random caches in the precision of `like`, with one crop that has no rows."""
    generator = torch.Generator().manual_seed(0)

    def random(*shape: int) -> Tensor:
        return torch.randn(shape, generator=generator).to(like)

    owners = np.repeat([0, 2, 3], [40, 1, 7])
    columns = 90 + places_among(owners)
    is_earlier = torch.from_numpy(np.arange(columns.max() + 1) <= columns[:, None]).to(like.device)
    visible = is_earlier & (random(*is_earlier.shape) > 0)
    module = SimpleNamespace(
        tree_keys=random(4, key_heads, 192, size), tree_values=random(4, key_heads, 192, size), attend=FUSED
    )
    query = random(len(owners), key_heads * groups, 1, size)
    key = random(len(owners), key_heads, 1, size)
    value = random(len(owners), key_heads, 1, size)

    def attend(layout: Grid | Spans, mask: Tensor) -> Tensor:
        return tree_attention(module, query, key, value, mask, scaling=size**-0.5, layout=layout)[0]

    fast = partial(attend, *in_spans(owners, columns, visible))
    plain = partial(attend, *on_a_grid(owners, columns, visible, groups, like.dtype))
    return paths.prove(TRITON_KERNELS, fast, plain, TOLERANCES[like.dtype])
