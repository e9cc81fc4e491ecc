"""Converts the ONNX graph of a PP-OCR recogniser into operations and weights that can be trained.

The graph itself is trained, because the generations, the sizes and the converters all differ.
"""

from graphlib import TopologicalSorter
from typing import Any, NamedTuple

import numpy as np
import onnx
from onnx import external_data_helper, helper, numpy_helper

from raytrain_ocr.errors import InputError, first_line
from raytrain_ocr.files.location import Location
from raytrain_ocr.models.ppocr.definition import INPUT, OPERATOR_NAMES, Operation
from raytrain_ocr.models.ppocr.fusion import Node, Weight, fuse, in_order
from raytrain_ocr.networks.refusal import UnsupportedGraph
from raytrain_ocr.runtime.onnx_session import open_session

# These do not change a tensor. Nor do the others change a list of sizes.
_COPIES = ("Identity", "Dropout", "Cast")
_SHAPE_COPIES = ("Reshape", "Squeeze", "Unsqueeze")
_MOST_ANGLES = 4  # A model with no more classes than this tells how a line is turned.


class Conversion(NamedTuple):
    operations: list[Operation]  # From the image to the frames.
    weights: list[np.ndarray]
    classifier: tuple[np.ndarray, np.ndarray]  # (classes, dim) and (classes,)


def read_graph(file: Location) -> onnx.ModelProto:
    """Returns the model with its weights, which may be in other files of its folder."""
    if not file.info().is_file:
        raise InputError(f"There is no file {file}.")
    try:
        model = onnx.load_from_string(file.read())
        external_data_helper.load_external_data_for_model(model, file.parent.uri)
    except Exception as error:  # Protobuf's errors and onnx's have no other common base class.
        raise InputError(
            f"{file} is damaged, or is not an ONNX file: {first_line(error)}"
        ) from None
    return model


def convert(model: onnx.ModelProto) -> Conversion:
    """Cuts the graph before its last linear layer, so that the fused CTC loss can take over."""
    values: dict[str, Any] = {value.name: Node(INPUT) for value in model.graph.input}
    values |= {tensor.name: numpy_helper.to_array(tensor) for tensor in model.graph.initializer}
    for proto in _sorted(list(model.graph.node)):
        inputs = [values.get(name) for name in proto.input]
        values.update(zip(proto.output, _results(proto, inputs, model), strict=False))

    result = values[model.graph.output[0].name]
    if isinstance(result, Node) and result.operator in ("Softmax", "Reshape"):
        used = {node.operator for node in in_order(result)}
        if unknown := sorted(used - {*OPERATOR_NAMES, INPUT, "BatchNormalization"}):
            raise UnsupportedGraph(f"uses operators that are not supported: {', '.join(unknown)}")
        match fuse(result):
            case Node("Softmax", (Node("Linear", (frames, Weight(weight), Weight(bias))),)):
                if len(bias) > _MOST_ANGLES:
                    return Conversion(*_operations(frames), (weight, bias))
    raise UnsupportedGraph(
        "is neither a file of `raytrain-ocr export` nor a PP-OCR text recogniser. The file of a "
        "PP-OCR recogniser has `rec` in its name, and not `det` or `cls`"
    )


def _sorted(nodes: list[onnx.NodeProto]) -> list[onnx.NodeProto]:
    """Puts each node after its inputs. ONNX requires that order, but some converters break it."""
    makers = {name: index for index, node in enumerate(nodes) for name in node.output if name}
    needs = {
        i: [makers[name] for name in node.input if name in makers] for i, node in enumerate(nodes)
    }
    return [nodes[index] for index in TopologicalSorter(needs).static_order()]


def _results(proto: onnx.NodeProto, inputs: list[Any], model: onnx.ModelProto) -> list[Any]:
    """Returns a node for each output of an operator, or an array if the output is a constant."""
    operator = proto.op_type
    attributes = {a.name: _plain(helper.get_attribute_value(a)) for a in proto.attribute}
    if operator == "Constant":
        (value,) = attributes.values()
        if "value" in attributes:
            return [numpy_helper.to_array(value)]
        return [np.array(value, np.int64 if "int" in next(iter(attributes)) else np.float32)]
    if operator in _COPIES and (operator != "Cast" or isinstance(inputs[0], Node)):
        return inputs[:1]
    if not any(isinstance(value, Node) for value in inputs):
        return _folded(proto, inputs, model)

    if all(_is_shape(value) for value in inputs if isinstance(value, Node)):
        if operator in _SHAPE_COPIES:  # PP-OCRv3 also reshapes weights to the shape they have.
            return inputs[:1]
        if f"Shape{operator}" in OPERATOR_NAMES:
            lists = (v if isinstance(v, Node) else np.ravel(v).tolist() for v in inputs)
            return [Node(f"Shape{operator}", tuple(lists), attributes)]
    arguments: tuple[Any, ...] = tuple(map(_plain, inputs))
    if operator == "Split":
        attributes.pop("num_outputs", None)
        parts = range(len(proto.output))
        return [
            Node(operator, arguments, attributes | {"parts": len(parts), "part": p}) for p in parts
        ]
    attributes = {k: v for k, v in attributes.items() if (operator, k) != ("Conv", "kernel_shape")}
    if operator == "ReduceMean" and arguments[1:]:  # From opset 18, the axes are an input.
        arguments, attributes = arguments[:1], attributes | {"axes": arguments[1]}
    if operator == "Clip" and attributes:  # Before opset 11, the bounds are attributes.
        arguments, attributes = (*arguments, attributes.get("min"), attributes.get("max")), {}
    return [Node(operator, arguments, attributes)] * len(proto.output)


def _folded(proto: onnx.NodeProto, inputs: list[Any], model: onnx.ModelProto) -> list[Any]:
    """Runs an operator on constants, with the meaning that it has in the model's opset."""
    named = {name: array for name, array in zip(proto.input, inputs, strict=True) if name}
    constants = [numpy_helper.from_array(array, name) for name, array in named.items()]
    outputs = list(map(helper.make_empty_tensor_value_info, proto.output))
    graph = helper.make_graph([proto], "constant", [], outputs, constants)
    alone = helper.make_model(graph, opset_imports=model.opset_import, ir_version=model.ir_version)
    session = open_session(alone.SerializeToString(), Location(proto.op_type), optimize=False)
    return list(session.run(None, {}))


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
        for value in node.inputs:
            if isinstance(value, Weight) and value not in names:
                names[value] = f"w{len(weights)}"
                weights.append(value.array)
        arguments = [names[v] if isinstance(v, Node | Weight) else v for v in node.inputs]
        names[node] = f"y{len(operations)}"
        operations.append(Operation(node.operator, arguments, node.attributes))
    return operations, weights
