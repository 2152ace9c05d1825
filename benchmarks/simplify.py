"""Simplify an ONNX export for the rivals, as one does before deploying a model.

netwright's export keeps each of a model's layers apart. Not every runtime folds them, so without
this step a comparison would partly be one of converters.
"""

from pathlib import Path

import numpy as np
import onnx
import onnxruntime
from numpy.typing import ArrayLike
from onnx import numpy_helper

Shapes = dict[str, list[int]]


def simplify(file: Path) -> None:
    """Fold constants, batch norm and scales in place. The result has only standard operators."""
    folded = file.with_suffix(".folded.onnx")
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_BASIC
    options.optimized_model_filepath = str(folded)
    onnxruntime.InferenceSession(file, options, ["CPUExecutionProvider"])
    model = onnx.load(folded)
    standard = [opset for opset in model.opset_import if not opset.domain]
    del model.opset_import[:]
    model.opset_import.extend(standard)
    inferred = onnx.shape_inference.infer_shapes(model).graph
    shapes = {
        value.name: [axis.dim_value for axis in value.type.tensor_type.shape.dim]
        for value in (*inferred.input, *inferred.value_info)
    }
    _bound_slices(model.graph, shapes)
    _standardize_shuffles(model.graph, shapes)
    del model.graph.value_info[:]
    onnx.save(model, file)


def _set_input(graph: onnx.GraphProto, node: onnx.NodeProto, index: int, value: ArrayLike) -> None:
    node.input[index] = f"{node.output[0]}/input{index}"
    graph.initializer.append(numpy_helper.from_array(np.int64(value), node.input[index]))


def _bound_slices(graph: onnx.GraphProto, shapes: Shapes) -> None:
    """Give each open-ended slice its real end, since pnnx does not terminate on a huge one."""
    constants = {tensor.name: tensor for tensor in graph.initializer}
    for node in graph.node:
        if node.op_type == "Slice":
            ends, axes = (numpy_helper.to_array(constants[name]) for name in node.input[2:4])
            sizes = [shapes[node.input[0]][axis] for axis in axes]
            _set_input(graph, node, 2, ends.clip(max=sizes))


def _standardize_shuffles(graph: onnx.GraphProto, shapes: Shapes) -> None:
    """Write each channel shuffle with five axes, as PyTorch does, so that pnnx recognises it."""
    reshapes = {node.output[0]: node for node in graph.node if node.op_type == "Reshape"}
    for node in graph.node:
        if node.op_type == "Transpose" and node.attribute[0].ints == [0, 2, 1, 3]:
            reshape = reshapes[node.input[0]]
            image_size = shapes[reshape.input[0]][2:]
            _set_input(graph, reshape, 1, shapes[node.input[0]][:3] + image_size)
            node.attribute[0].ints.append(4)
