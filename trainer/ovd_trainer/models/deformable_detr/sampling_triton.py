"""Deformable sampling as two Triton kernels, which never store the samples. See `sampling` for shapes.

A program handles a block of queries for one head of one image, and sums in float32.
"""
# Triton reads a kernel's annotations as part of its program, so only constants have them.
# mypy: allow-untyped-defs

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

BLOCK_ELEMENTS = 1024  # queries x channels in a program: with four warps, 16 bytes of bfloat16 a thread


@triton.jit
def _block(
    tokens, queries, HEADS: tl.constexpr, CHANNELS: tl.constexpr, ROWS: tl.constexpr,
    LANES: tl.constexpr,
):  # fmt: skip
    """This program's (image, query, head) rows, where its head's values begin, and what is in range."""
    image = (tl.program_id(1) // HEADS).to(tl.int64)
    head = tl.program_id(1) % HEADS
    query = tl.program_id(0) * ROWS + tl.arange(0, ROWS)
    channel = tl.arange(0, LANES)[None, :]
    row = (image * queries + query) * HEADS + head
    origin = (image * tokens * HEADS + head) * CHANNELS + channel
    live = query < queries
    return row, row[:, None] * CHANNELS + channel, origin, live, live[:, None] & (channel < CHANNELS)


@triton.jit
def _axis(location, side):
    """The cell before a sample, and how far beyond it the sample lies."""
    place = location * side - 0.5
    before = tl.floor(place)
    return tl.minimum(tl.maximum(before, -2.0), side.to(tl.float32)).to(tl.int32), place - before


@triton.jit
def _corner(x, y, width, height, first, STRIDE: tl.constexpr):
    inside = (x >= 0) & (x < width) & (y >= 0) & (y < height)
    return ((first + y * width + x) * STRIDE)[:, None], inside[:, None]


@triton.jit
def forward_kernel(
    values, levels, locations, weights, output, tokens, queries,
    HEADS: tl.constexpr, CHANNELS: tl.constexpr, LEVELS: tl.constexpr, POINTS: tl.constexpr,
    ROWS: tl.constexpr, LANES: tl.constexpr,
):  # fmt: skip
    row, own, origin, live, wanted = _block(tokens, queries, HEADS, CHANNELS, ROWS, LANES)
    total = tl.zeros((ROWS, LANES), tl.float32)
    for level in range(LEVELS):
        width = tl.load(levels + 3 * level)
        height = tl.load(levels + 3 * level + 1)
        first = tl.load(levels + 3 * level + 2)
        for point in range(POINTS):
            at = (row * LEVELS + level) * POINTS + point
            x, across = _axis(tl.load(locations + 2 * at, live, 0.0), width)
            y, down = _axis(tl.load(locations + 2 * at + 1, live, 0.0), height)
            weight = tl.load(weights + at, live, 0.0)
            for dy in tl.static_range(2):
                for dx in tl.static_range(2):
                    cell, inside = _corner(x + dx, y + dy, width, height, first, HEADS * CHANNELS)
                    value = tl.load(values + origin + cell, wanted & inside, 0.0).to(tl.float32)
                    share = (across if dx else 1 - across) * (down if dy else 1 - down)
                    total += (weight * share)[:, None] * value
    tl.store(output + own, total.to(output.dtype.element_ty), wanted)


@triton.jit
def backward_kernel(
    values, levels, locations, weights, output_gradient, value_gradient,
    location_gradient, weight_gradient, tokens, queries,
    HEADS: tl.constexpr, CHANNELS: tl.constexpr, LEVELS: tl.constexpr, POINTS: tl.constexpr,
    ROWS: tl.constexpr, LANES: tl.constexpr,
):  # fmt: skip
    row, own, origin, live, wanted = _block(tokens, queries, HEADS, CHANNELS, ROWS, LANES)
    gradient = tl.load(output_gradient + own, wanted, 0.0).to(tl.float32)
    for level in range(LEVELS):
        width = tl.load(levels + 3 * level)
        height = tl.load(levels + 3 * level + 1)
        first = tl.load(levels + 3 * level + 2)
        for point in range(POINTS):
            at = (row * LEVELS + level) * POINTS + point
            x, across = _axis(tl.load(locations + 2 * at, live, 0.0), width)
            y, down = _axis(tl.load(locations + 2 * at + 1, live, 0.0), height)
            weight = tl.load(weights + at, live, 0.0)
            by_weight = tl.zeros((ROWS,), tl.float32)
            by_x = tl.zeros((ROWS,), tl.float32)
            by_y = tl.zeros((ROWS,), tl.float32)
            for dy in tl.static_range(2):
                for dx in tl.static_range(2):
                    cell, inside = _corner(x + dx, y + dy, width, height, first, HEADS * CHANNELS)
                    value = tl.load(values + origin + cell, wanted & inside, 0.0).to(tl.float32)
                    share_x = across if dx else 1 - across
                    share_y = down if dy else 1 - down
                    spread = (weight * share_x * share_y)[:, None] * gradient
                    tl.atomic_add(value_gradient + origin + cell, spread, wanted & inside, sem="relaxed")
                    product = tl.sum(value * gradient, axis=1)
                    by_weight += share_x * share_y * product
                    by_x += (2 * dx - 1) * share_y * product
                    by_y += (2 * dy - 1) * share_x * product
            tl.store(weight_gradient + at, by_weight, live)
            tl.store(location_gradient + 2 * at, by_x * weight * width, live)
            tl.store(location_gradient + 2 * at + 1, by_y * weight * height, live)


def _launch(kernel: Any, inputs: tuple[Tensor, ...], outputs: tuple[Tensor, ...]) -> None:
    images, tokens, heads, channels = inputs[0].shape
    _, queries, _, levels, points = inputs[3].shape
    lanes = triton.next_power_of_2(channels)
    rows = max(1, BLOCK_ELEMENTS // lanes)
    kernel[triton.cdiv(queries, rows), images * heads](
        *(each.contiguous() for each in inputs),
        *outputs,
        *(tokens, queries, heads, channels, levels, points, rows, lanes),
    )


# As custom operators, the kernels are single steps to torch.compile, at any size.
@torch.library.custom_op("ovdkit::deformable_sample", mutates_args=())
def sample_fused(values: Tensor, levels: Tensor, locations: Tensor, weights: Tensor) -> Tensor:
    output = _new_output(values, levels, locations, weights)
    _launch(forward_kernel, (values, levels, locations, weights), (output,))
    return output


@torch.library.custom_op("ovdkit::deformable_sample_backward", mutates_args=())
def _gradients(
    values: Tensor, levels: Tensor, locations: Tensor, weights: Tensor, gradient: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    outputs = _new_gradients(values, levels, locations, weights, gradient)
    _launch(backward_kernel, (values, levels, locations, weights, gradient), outputs)
    return outputs


def _new_output(values: Tensor, levels: Tensor, locations: Tensor, weights: Tensor) -> Tensor:
    return values.new_empty(values.shape[0], weights.shape[1], values.shape[2] * values.shape[3])


def _new_gradients(
    values: Tensor, levels: Tensor, locations: Tensor, weights: Tensor, gradient: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    by_value = values.new_zeros(values.shape, dtype=torch.float32)
    return by_value, locations.new_empty(locations.shape), weights.new_empty(weights.shape)


def _remember(ctx: Any, inputs: tuple[Tensor, ...], output: Tensor) -> None:
    ctx.save_for_backward(*inputs)


def _backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, Tensor, Tensor]:
    values, levels, locations, weights = ctx.saved_tensors
    by_value, by_location, by_weight = _gradients(values, levels, locations, weights, gradient)
    return by_value.to(values.dtype), None, by_location, by_weight


sample_fused.register_fake(_new_output)
_gradients.register_fake(_new_gradients)
sample_fused.register_autograd(_backward, setup_context=_remember)
