"""The parts of an exported model that are written in ONNX's own operators."""

from typing import Any

import onnx
from onnxscript import opset18 as op

from ovd_trainer.data.batches import PAD_MULTIPLE
from ovd_trainer.models.deformable_detr.layers import LEVELS
from ovd_trainer.recipe import InferenceSettings

OPSET = op.version  # the first whose Resize smooths as it shrinks
SMOOTHLY = '<mode = "linear", antialias = 1, exclude_outside = 1>'


def resizing(settings: InferenceSettings, ir_version: int) -> onnx.ModelProto:
    """`plain_view` and `pad_images`. Its outputs are the first four arguments of `Graph.forward`.

    As torch does, it resizes across and then down, and rounds to whole levels after each.
    """
    return onnx.parser.parse_model(f"""
        <ir_version: {ir_version}, opset_import: ["" : {OPSET}]>
        resizing (uint8[height, width, 3] image) => (
            uint8[1, ?, ?, 3] resized, uint8[1, ?, {PAD_MULTIPLE}, ?, {PAD_MULTIPLE}, 3] blocks,
            int64[2] size, int64[2] original_size
        ) <
            double short_side = {{{settings.short_side}}}, double max_side = {{{settings.max_side}}},
            int64[1] multiple = {{{PAD_MULTIPLE}}}, int64[2] swap = {{1, 0}},
            int64[1] zero = {{0}}, int64[1] one = {{1}}, int64[1] three = {{3}},
            int64[5] zeros = {{0, 0, 0, 0, 0}}, float half = {{0.5}}
        > {{
            original_shape = Shape <end = 2> (image)
            sides = Cast <to = {onnx.TensorProto.DOUBLE}> (original_shape)
            shorter = ReduceMin (sides)
            longer = ReduceMax (sides)
            scale_of_shorter = Div (short_side, shorter)
            scale_of_longer = Div (max_side, longer)
            scale = Min (scale_of_shorter, scale_of_longer)
            scaled = Mul (sides, scale)
            rounded = Round (scaled)
            whole = Cast <to = {onnx.TensorProto.INT64}> (rounded)
            shape = Max (whole, one)
            batch = Unsqueeze (image, zero)
            planes = Transpose <perm = [0, 3, 1, 2]> (batch)
            values = Cast <to = {onnx.TensorProto.FLOAT}> (planes)
            old_height = Gather (original_shape, zero)
            new_width = Gather (shape, one)
            across_shape = Concat <axis = 0> (one, three, old_height, new_width)
            across = Resize {SMOOTHLY} (values, , , across_shape)
            across_raised = Add (across, half)
            across_levels = Floor (across_raised)
            planes_shape = Concat <axis = 0> (one, three, shape)
            down = Resize {SMOOTHLY} (across_levels, , , planes_shape)
            down_raised = Add (down, half)
            levels = Floor (down_raised)
            resized_planes = Cast <to = {onnx.TensorProto.UINT8}> (levels)
            resized = Transpose <perm = [0, 2, 3, 1]> (resized_planes)
            negative = Neg (shape)
            missing = Mod (negative, multiple)
            padding = Concat <axis = 0> (zeros, missing, zero)
            padded = Pad (resized, padding)
            whole_shape = Add (shape, missing)
            counts = Div (whole_shape, multiple)
            rows, columns = Split <num_outputs = 2> (counts)
            blocks_shape = Concat <axis = 0> (one, rows, multiple, columns, multiple, three)
            blocks = Reshape (padded, blocks_shape)
            size = Gather (shape, swap)
            original_size = Gather (original_shape, swap)
        }}
    """)


def remainder(values: Any, divisor: Any) -> Any:
    """Of whole numbers. The exporter's own cannot divide by a size that varies."""
    return op.Mod(values, divisor)


def deformable_sampling(values: Any, levels: Any, locations: Any, weights: Any) -> Any:
    """`sample_plain`, for one image."""
    values = op.Transpose(op.Squeeze(values, [0]), perm=[1, 2, 0])  # [heads, channels, tokens]
    grids = op.Transpose(op.Squeeze(op.Sub(op.Add(locations, locations), 1.0), [0]), perm=[2, 1, 0, 3, 4])
    weights = op.Transpose(weights, perm=[3, 2, 0, 1, 4])  # [levels, heads, 1, queries, points]
    levels = op.Cast(levels, to=onnx.TensorProto.INT64)
    parts = []
    for level in range(LEVELS):
        width, height, first = (op.Gather(op.Gather(levels, level), [column]) for column in range(3))
        tokens = op.Slice(values, first, op.Add(first, op.Mul(width, height)), [2])
        maps = op.Reshape(tokens, op.Concat(op.Shape(values, end=2), height, width, axis=0))
        samples = op.GridSample(maps, op.Gather(grids, level))
        parts.append(op.ReduceSum(op.Mul(samples, op.Gather(weights, level)), [3], keepdims=0))
    by_query = op.Transpose(op.Sum(*parts), perm=[2, 0, 1])
    return op.Unsqueeze(op.Flatten(by_query), [0])
