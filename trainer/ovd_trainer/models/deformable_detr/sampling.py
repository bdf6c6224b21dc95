"""Deformable attention's core: a weighted sum of bilinear samples, in three equivalent forms.

All take `values` [images, tokens, heads, channels]; `levels`, int32 [levels, (width, height, first token)];
float32 `locations` [images, queries, heads, levels, points, (x, y)], from 0 to 1 across a level; and float32
`weights` [images, queries, heads, levels, points]. They return [images, queries, heads x channels].
"""

from collections.abc import Callable
from functools import partial
from importlib.util import find_spec
from typing import Any

import scipy.sparse
import torch
from torch import Tensor
from torch.nn import functional as F

from ovd_corpus.fast_paths import TRITON_KERNELS, FastPaths
from ovd_corpus.hardware import compile_obstacle
from ovd_trainer.models.base import full_precision

HAS_TRITON = find_spec("triton") is not None
if HAS_TRITON:
    from ovd_trainer.models.deformable_detr.sampling_triton import sample_fused


def sample(values: Tensor, levels: Tensor, locations: Tensor, weights: Tensor, fused: bool) -> Tensor:
    if torch.compiler.is_exporting():
        return sample_opaque(values, levels, locations, weights)
    if fused and values.is_cuda:
        return sample_fused(values, levels, locations, weights)
    form = sample_sparse if values.is_cpu else sample_plain
    with full_precision(values):
        return form(values.float(), levels, locations, weights).to(values.dtype)


def sample_plain(values: Tensor, levels: Tensor, locations: Tensor, weights: Tensor) -> Tensor:
    """The definition, by `grid_sample`."""
    parts = []
    for level, (width, height, first) in enumerate(levels.tolist()):
        maps = values[:, first : first + width * height].permute(0, 2, 3, 1).flatten(0, 1)
        grid = 2 * locations[:, :, :, level].transpose(1, 2).flatten(0, 1) - 1
        samples = F.grid_sample(maps.unflatten(2, (height, width)), grid, align_corners=False)
        parts.append((samples * weights[:, :, :, level].transpose(1, 2).flatten(0, 1)[:, None]).sum(-1))
    return torch.stack(parts).sum(0).view(len(values), -1, locations.shape[1]).mT


@torch.library.custom_op("ovdkit::sample", mutates_args=())
def sample_opaque(values: Tensor, levels: Tensor, locations: Tensor, weights: Tensor) -> Tensor:
    """A single operation to an exporter, which cannot follow shapes that are read from a tensor."""
    return sample_plain(values, levels, locations, weights).contiguous()


@sample_opaque.register_fake
def _sampled_shape(values: Tensor, levels: Tensor, locations: Tensor, weights: Tensor) -> Tensor:
    return values.new_empty(*locations.shape[:2], values.shape[2] * values.shape[3])


@torch.compiler.disable
def sample_sparse(values: Tensor, levels: Tensor, locations: Tensor, weights: Tensor) -> Tensor:
    """For CPUs: a sparse matrix, with an entry for each corner of each sample, times the values."""
    images, tokens, heads, channels = values.shape
    widths, heights, firsts = levels.repeat_interleave(weights.shape[-1], dim=0).T.contiguous()
    x, y = locations.flatten(3, 4).unbind(-1)
    columns, column_shares = _neighbours(x, widths)
    rows, row_shares = _neighbours(y, heights)
    origins = torch.arange(images)[:, None] * tokens * heads + torch.arange(heads)
    rows = (rows * widths + firsts) * heads + origins.int()[:, None, :, None, None]
    corners = rows[..., :, None, :] + (columns * heads)[..., None, :, :]
    shares = (row_shares * weights.flatten(3)[..., None, :])[..., :, None, :] * column_shares[..., None, :, :]
    mixed = _SparseProduct.apply(
        values.reshape(-1, channels), corners.flatten(3).flatten(0, 2), shares.flatten(3).flatten(0, 2)
    )
    return mixed.view(images, -1, heads * channels)


def prove_kernels(
    paths: FastPaths, device: torch.device, wanted: bool, heads: int, channels: int, points: int
) -> bool:
    if not paths.allow(TRITON_KERNELS, wanted, compile_obstacle(device)):
        return False
    return prove_form(paths, TRITON_KERNELS, sample_fused, device, heads, channels, points)


@torch.inference_mode(False)
def prove_form(
    paths: FastPaths,
    name: str,
    form: Callable[..., Tensor],
    device: torch.device,
    heads: int,
    channels: int,
    points: int,
) -> bool:
    """Its output and gradients against the definition's, with some samples outside the maps."""
    generator = torch.Generator().manual_seed(0)
    levels = torch.tensor([[32, 16, 0], [16, 8, 512], [8, 4, 640], [4, 2, 672]], dtype=torch.int32).to(device)
    tokens = 680
    values = torch.randn(2, tokens, heads, channels, generator=generator).to(device)
    weights = torch.rand(2, tokens, heads, len(levels), points, generator=generator).to(device)
    # Odd multiples of 1/256 lie on no cell's edge, where a gradient has two values.
    locations = ((2 * torch.randint(-16, 144, (*weights.shape, 2), generator=generator) + 1) / 256).to(device)
    direction = torch.randn(2, tokens, heads * channels, generator=generator).to(device)
    leaves = [each.requires_grad_() for each in (values, locations, weights)]

    def with_gradients(function: Callable[..., Tensor]) -> list[Tensor]:
        with torch.enable_grad(), full_precision(values):
            output = function(values, levels, locations, weights)
            return [output, *torch.autograd.grad(output, leaves, direction)]

    return paths.prove(name, partial(with_gradients, form), partial(with_gradients, sample_plain), 1e-4)


def _neighbours(locations: Tensor, sides: Tensor) -> tuple[Tensor, Tensor]:
    """Along one axis, the two cells around each sample and their shares: [..., 2, samples] each."""
    place = locations * sides.float() - 0.5
    before = place.detach().floor()
    fraction = place - before
    cells = before.int()[..., None, :] + torch.tensor([[0], [1]], dtype=torch.int32)
    inside = cells.clamp(torch.zeros_like(sides), sides - 1)
    return inside, torch.stack([1 - fraction, fraction], dim=-2) * (inside == cells).float()


class _SparseProduct(torch.autograd.Function):
    """`embedding_bag`, with a backward pass that sorts nothing."""

    @staticmethod
    def forward(ctx: Any, table: Tensor, rows: Tensor, shares: Tensor) -> Tensor:
        ctx.save_for_backward(table, rows, shares)
        return F.embedding_bag(rows, table.detach(), per_sample_weights=shares.detach(), mode="sum")

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor, None, Tensor]:
        table, rows, shares = (saved.detach() for saved in ctx.saved_tensors)
        gradient = gradients[0].contiguous()
        shape = (len(rows), len(table))
        starts = torch.arange(len(rows) + 1, dtype=rows.dtype) * rows.shape[1]
        matrix = scipy.sparse.csr_array((shares.numpy().ravel(), rows.numpy().ravel(), starts.numpy()), shape)
        with torch.enable_grad():
            mixed = F.embedding_bag(rows, table, per_sample_weights=shares.requires_grad_(), mode="sum")
        (by_share,) = torch.autograd.grad(mixed, shares, gradient)
        return torch.from_numpy(matrix.T @ gradient.numpy()), None, by_share
