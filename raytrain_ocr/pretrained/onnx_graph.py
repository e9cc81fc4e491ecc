"""Converts the ONNX graph of a PP-OCR recogniser into operations and weights that can be trained.

The graph itself is trained, because the generations, the sizes and the converters all differ.
"""

from typing import Any, NamedTuple

import numpy as np
import onnx
from onnx import helper, numpy_helper

from raytrain_ocr.models.ppocr.network import INPUT, Operation
from raytrain_ocr.models.ppocr.operators import OPERATORS
from raytrain_ocr.pretrained.fusion import Node, Weight, fuse, in_order

# These do not change a tensor. Nor do the others change a list of sizes.
_COPIES = ("Identity", "Dropout", "Cast")
_SHAPE_COPIES = ("Reshape", "Squeeze", "Unsqueeze")


class UnsupportedGraph(Exception):
    """Its message completes a sentence that begins with the file's name."""


class Converted(NamedTuple):
    operations: list[Operation]  # From the image to the frames.
    weights: list[np.ndarray]
    classifier: tuple[np.ndarray, np.ndarray]  # (classes, dim) and (classes,)


def convert(model: onnx.ModelProto) -> Converted:
    """Cuts the graph before its last linear layer, so that the fused CTC loss can take over."""
    values: dict[str, Any] = {value.name: Node(INPUT) for value in model.graph.input}
    values |= {tensor.name: numpy_helper.to_array(tensor) for tensor in model.graph.initializer}
    opsets = {opset.domain: opset.version for opset in model.opset_import}
    for proto in model.graph.node:
        inputs = [values.get(name) for name in proto.input]
        values.update(zip(proto.output, _results(proto, inputs, opsets), strict=False))

    match fuse(values[model.graph.output[0].name]):
        case Node("Softmax", (Node("Linear", (frames, Weight(weight), Weight(bias))),)):
            return Converted(*_operations(frames), (weight, bias))
    raise UnsupportedGraph(
        "does not end in a linear layer and a softmax, so it is not a PP-OCR text recogniser. "
        "The file of a recogniser has `rec` in its name, and not `det` or `cls`"
    )


def _results(proto: onnx.NodeProto, inputs: list[Any], opsets: dict[str, int]) -> list[Any]:
    """Returns a node for each output of an operator, or an array if the output is a constant."""
    operator = proto.op_type
    attributes = {a.name: _plain(helper.get_attribute_value(a)) for a in proto.attribute}
    if operator == "Constant":
        (value,) = attributes.values()
        return [numpy_helper.to_array(value) if "value" in attributes else np.array(value)]
    if operator in _COPIES and (operator != "Cast" or isinstance(inputs[0], Node)):
        return inputs[:1]
    if not any(isinstance(value, Node) for value in inputs):
        from onnx.reference import ReferenceEvaluator  # It is slow to import, and seldom needed.

        feeds = dict(zip(proto.input, inputs, strict=True))
        return list(ReferenceEvaluator(proto, opsets=opsets).run(None, feeds))

    if all(_is_shape(value) for value in inputs if isinstance(value, Node)):
        if operator in _SHAPE_COPIES:  # PP-OCRv3 also reshapes weights to the shape they have.
            return inputs[:1]
        if f"Shape{operator}" in OPERATORS:
            lists = (v if isinstance(v, Node) else np.ravel(v).tolist() for v in inputs)
            return [Node(f"Shape{operator}", tuple(lists), attributes)]
    arguments = tuple(map(_plain, inputs))
    if operator == "Split":
        attributes.pop("num_outputs", None)
        parts = range(len(proto.output))
        return [
            Node(operator, arguments, attributes | {"parts": len(parts), "part": p}) for p in parts
        ]
    attributes = {k: v for k, v in attributes.items() if (operator, k) != ("Conv", "kernel_shape")}
    return [Node(operator, arguments, attributes)]


def _is_shape(node: Node) -> bool:
    return node.operator.startswith("Shape")


def _plain(value: Any) -> Any:
    """Returns an array of floats as a weight, and any other constant as JSON can hold it."""
    if isinstance(value, bytes):
        return value.decode()
    if not isinstance(value, np.ndarray):
        return value
    if value.dtype.kind != "f":
        return value.tolist()
    return value.item() if value.size == 1 and value.ndim < 2 else Weight(value.astype(np.float32))


def _operations(result: Node) -> tuple[list[Operation], list[np.ndarray]]:
    """Returns the operations that lead to `result`, and their weights."""
    operations: list[Operation] = []
    weights: list[np.ndarray] = []
    names: dict[Node | Weight, str] = {}
    for node in in_order(result):
        if node.operator == INPUT:
            names[node] = INPUT
            continue
        if node.operator not in OPERATORS:
            raise UnsupportedGraph(f"uses the operator {node.operator}, which is not supported")
        for value in node.inputs:
            if isinstance(value, Weight) and value not in names:
                names[value] = f"w{len(weights)}"
                weights.append(value.array)
        arguments = [names[v] if isinstance(v, Node | Weight) else v for v in node.inputs]
        names[node] = f"y{len(operations)}"
        operations.append(Operation(node.operator, arguments, node.attributes))
    return operations, weights
