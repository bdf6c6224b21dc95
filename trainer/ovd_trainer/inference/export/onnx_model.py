"""A detector as one ONNX model: an image of any size in, and what `detect` reports out."""

import json
import logging
import warnings
from collections.abc import Sequence

import onnx
import torch
from torch import Tensor
from torch.export import Dim

from ovd_trainer.data.batches import PAD_MULTIPLE
from ovd_trainer.inference.export.graph import Graph
from ovd_trainer.inference.export.operators import OPSET, deformable_sampling, remainder, resizing
from ovd_trainer.recipe import InferenceSettings

PREPARED = ("resized", "blocks", "size", "original_size")
QUERIES = "queries"
OUTPUTS = ("boxes", "scores", "labels")
SPARE_BLOCKS = 16  # of padding in the example, so that even Swin's last stage has several windows
RESIZING = "resizing/"  # begins the names in that part of the graph


def trace(graph: Graph, rows: Tensor, settings: InferenceSettings) -> onnx.ModelProto:
    """With the queries as an input."""
    free = Dim.DYNAMIC
    # The exporter talks about its own internals, and `check` is what shows whether it did well.
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    with warnings.catch_warnings(action="ignore"):
        program = torch.onnx.export(
            graph.eval(),
            _example(rows, settings),
            input_names=[*PREPARED, QUERIES],
            output_names=OUTPUTS,
            opset_version=OPSET,
            dynamic_shapes=({1: free, 2: free}, {1: free, 3: free}, None, None, {0: free}),
            custom_translation_table={
                torch.ops.ovdkit.sample.default: deformable_sampling,
                torch.ops.aten.remainder.Scalar: remainder,
            },
            verbose=False,
        )
    assert program is not None
    model = program.model_proto
    _put_before(model.graph, resizing(settings, model.ir_version).graph)
    _forget_origin(model.graph)
    return model


def build_in(model: onnx.ModelProto, rows: Tensor, names: Sequence[str]) -> None:
    """Turn the input of queries into a constant, and note what each label means."""
    model.graph.input.remove(next(each for each in model.graph.input if each.name == QUERIES))
    model.graph.initializer.append(onnx.numpy_helper.from_array(rows.numpy(), QUERIES))
    model.metadata_props.add(key=QUERIES, value=json.dumps(list(names)))


def _example(rows: Tensor, settings: InferenceSettings) -> tuple[Tensor, ...]:
    """torch takes a dimension of 1 to be fixed, so there are three queries and no feature map is small."""
    width = settings.max_side
    height = width * 2 // 3
    resized = torch.zeros(1, height, width, 3, dtype=torch.uint8)
    down, across = (side // PAD_MULTIPLE + SPARE_BLOCKS for side in (height, width))
    blocks = resized.new_zeros(1, down, PAD_MULTIPLE, across, PAD_MULTIPLE, 3)
    size = torch.tensor([width, height])
    return resized, blocks, size, size.clone(), rows[[0, 0, 0]]


def _put_before(graph: onnx.GraphProto, first: onnx.GraphProto) -> None:
    """In place, since `onnx.compose` would copy the weights several times."""
    onnx.compose.add_prefix_graph(first, RESIZING, rename_inputs=False, rename_outputs=False, inplace=True)
    for number, node in enumerate(first.node):
        graph.node.insert(number, node)
    graph.initializer.extend(first.initializer)
    del graph.input[: len(PREPARED)]
    graph.input.insert(0, first.input[0])


def _forget_origin(graph: onnx.GraphProto) -> None:
    """The exporter notes each node's source file by its absolute path, and the shapes that it assumed."""
    del graph.value_info[:]
    for part in (graph, *graph.node, *graph.input, *graph.output, *graph.initializer):
        del part.metadata_props[:]
    graph.input[-1].type.tensor_type.shape.dim[0].dim_param = QUERIES
    for output in graph.output:
        output.type.tensor_type.shape.dim[0].dim_param = "detections"
