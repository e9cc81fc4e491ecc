"""Writes the operations of a PP-OCR network as ONNX nodes, in forms that ONNX Runtime fuses."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

from raytrain_ocr.networks.opset import OPSET, gelu


class Nodes:
    """A graph that is being built. `op.Add(x, 1.0)` appends a node, and returns its output's name.

    An input is the name of a value, a constant, or None if it is left out.
    """

    def __init__(self) -> None:
        self.graph = onnx.GraphProto(name="ppocr")

    def __getattr__(self, operator: str) -> Callable[..., str]:
        if fused := _FUSED.get(operator):
            return partial(fused, self)
        return partial(self.append, operator.removeprefix("Shape") or operator)

    def append(
        self, operator: str, *inputs: Any, parts: int = 1, part: int = 0, **attributes: Any
    ) -> str:
        # What an earlier opset had as an attribute may be an input now.
        later = onnx.defs.get_schema(operator, OPSET).inputs[len(inputs) :]
        inputs += tuple(attributes.pop(i.name.removeprefix("constant_"), None) for i in later)
        if operator == "Split" and inputs[1] is None:
            attributes["num_outputs"] = parts
        name, names = f"n{len(self.graph.node)}", list(map(self._name, inputs))
        while not names[-1]:
            names.pop()
        outputs = [f"{name}_{index}" for index in range(parts)]
        self.graph.node.append(helper.make_node(operator, names, outputs, name, **attributes))
        return outputs[part]

    def _name(self, value: Any) -> str:
        if value is None or isinstance(value, str):
            return value or ""
        array, name = np.asarray(value), f"c{len(self.graph.initializer)}"
        array = array.astype(np.float32 if array.dtype.kind == "f" else np.int64, copy=False)
        self.graph.initializer.append(numpy_helper.from_array(array, name))
        return name


def _attention(op: Nodes, query: str, transposed_key: str, value: str, scale: float) -> str:
    return op.MatMul(op.Softmax(op.MatMul(op.Mul(query, scale), transposed_key)), value)


def _channel_affine(op: Nodes, x: str, factor: np.ndarray, term: np.ndarray) -> str:
    mean, variance = np.zeros_like(term), np.ones_like(term)
    return op.BatchNormalization(x, factor, term, mean, variance, epsilon=0.0)


_FUSED: dict[str, Callable[..., str]] = {
    "Attention": _attention,
    "ChannelAffine": _channel_affine,
    "Gelu": gelu,
    "Linear": lambda op, x, weight, bias: op.Add(op.MatMul(x, weight.T), bias),
    "Swish": lambda op, x: op.Mul(x, op.Sigmoid(x)),
}
