"""`tree_attention` as a Triton kernel. A program takes one key head of one crop, with an online softmax."""
# Triton reads a kernel's annotations as part of its program, so only constants have them.
# mypy: allow-untyped-defs

import torch
import triton
import triton.language as tl
from torch import Tensor

BLOCK = 64  # queries, and columns of the cache, at a time


@triton.jit(do_not_specialize=["mask_stride"])
def attention_kernel(
    queries, keys, values, visible, spans, output, capacity, mask_stride,
    KEY_HEADS: tl.constexpr, GROUPS: tl.constexpr, SIZE: tl.constexpr, LANES: tl.constexpr,
    BLOCK: tl.constexpr,
):  # fmt: skip
    crop = tl.program_id(0) // KEY_HEADS
    head = tl.program_id(0) % KEY_HEADS
    first = tl.load(spans + 3 * crop)
    count = tl.load(spans + 3 * crop + 1).to(tl.int32) * GROUPS
    length = tl.load(spans + 3 * crop + 2).to(tl.int32)
    channel = tl.arange(0, LANES)[None, :]
    origin = tl.program_id(0).to(tl.int64) * capacity * SIZE + channel
    for first_query in range(0, count, BLOCK):
        query_number = first_query + tl.arange(0, BLOCK)[:, None]
        live = query_number < count
        row = first + query_number // GROUPS
        own = ((row * KEY_HEADS + head) * GROUPS + query_number % GROUPS) * SIZE + channel
        query = tl.load(queries + own, live & (channel < SIZE), 0.0)
        best = tl.full((BLOCK,), -1e30, tl.float32)
        total = tl.zeros((BLOCK,), tl.float32)
        mixed = tl.zeros((BLOCK, LANES), tl.float32)
        for first_column in range(0, length, BLOCK):
            column = first_column + tl.arange(0, BLOCK)
            cached = origin + column[:, None] * SIZE
            is_cached = (column[:, None] < length) & (channel < SIZE)
            key = tl.load(keys + cached, is_cached, 0.0)
            value = tl.load(values + cached, is_cached, 0.0)
            sees = tl.load(
                visible + row * mask_stride + column[None, :], live & (column[None, :] < length), 0
            )
            scores = tl.dot(query, tl.trans(key), input_precision="ieee")
            scores = tl.where(sees != 0, scores, -float("inf"))
            new_best = tl.maximum(best, tl.max(scores, axis=1))
            fading = tl.exp(best - new_best)
            weights = tl.exp(scores - new_best[:, None])
            total = total * fading + tl.sum(weights, axis=1)
            mixed = tl.dot(weights.to(value.dtype), value, mixed * fading[:, None], input_precision="ieee")
            best = new_best
        mixed /= tl.maximum(total, 1e-30)[:, None]
        tl.store(output + own, mixed.to(output.dtype.element_ty), live & (channel < SIZE))


# As a custom operator, the kernel is a single step to torch.compile, at any size.
@torch.library.custom_op("ovdkit::attend_to_spans", mutates_args=())
def attend_to_spans(queries: Tensor, keys: Tensor, values: Tensor, visible: Tensor, spans: Tensor) -> Tensor:
    """Scaled `queries` are [rows, heads, size], and the caches [crops, key heads, columns, size].

    `visible` is bool [rows, columns]. A row that is in no span gives zeros.
    """
    _, key_heads, capacity, size = keys.shape
    output = _new_output(queries, keys, values, visible, spans)
    visible = visible if visible.stride(1) == 1 else visible.contiguous()
    attention_kernel[(len(spans) * key_heads,)](
        *(queries.contiguous(), keys.contiguous(), values.contiguous(), visible, spans.contiguous(), output),
        *(capacity, visible.stride(0), key_heads, queries.shape[1] // key_heads, size),
        *(max(16, triton.next_power_of_2(size)), BLOCK),
        num_stages=2,
    )
    return output


@attend_to_spans.register_fake
def _new_output(queries: Tensor, keys: Tensor, values: Tensor, visible: Tensor, spans: Tensor) -> Tensor:
    return queries.new_zeros(queries.shape)
