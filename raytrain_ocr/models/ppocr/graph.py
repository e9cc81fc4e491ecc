"""A PP-OCR network as an ONNX graph. It is written from its operations, without PyTorch."""

from collections.abc import Mapping
from typing import Any, Literal

import numpy as np
import onnx
from onnx import TensorProto, helper

from raytrain_ocr.models.ppocr.definition import CLASSIFIER, ENCODER_WEIGHT, INPUT, Graph
from raytrain_ocr.models.ppocr.nodes import Nodes
from raytrain_ocr.networks.opset import OPSET


def ppocr_graph(
    definition: str,
    state: Mapping[str, np.ndarray],
    output: Literal["logits", "probabilities"] = "logits",
) -> onnx.ModelProto:
    """Returns the graph from `pixels` and `extents` to `output`, (batch, frames, classes).

    Args:
        definition: `model.definition`.
        state: The weights of the checkpoint.
        output: Where the graph ends.
    """
    graph, op = Graph.model_validate_json(definition), Nodes()
    values: dict[str, Any] = {INPUT: _normalized(op)}
    for index, scale in enumerate(graph.scales):
        values[f"w{index}"] = state[ENCODER_WEIGHT.format(index)] * scale
    for index, (operator, arguments, attributes) in enumerate(graph.operations):
        inputs = [values[a] if isinstance(a, str) else a for a in arguments]
        values[f"y{index}"] = frames = getattr(op, operator)(*inputs, **attributes)
    weight, bias = (state[name] for name in CLASSIFIER)
    logits = op.Linear(frames, weight, bias)
    if output == "probabilities":
        op.Softmax(logits)
    op.graph.node[-1].output[0] = output

    typed = helper.make_tensor_value_info
    op.graph.input.append(typed("pixels", TensorProto.UINT8, ["batch", graph.height, "width", 3]))
    op.graph.input.append(typed("extents", TensorProto.INT64, ["batch", 2]))
    op.graph.output.append(typed(output, TensorProto.FLOAT, ["batch", "frames", len(bias)]))
    return helper.make_model_gen_version(op.graph, opset_imports=[helper.make_opsetid("", OPSET)])


def _normalized(op: Nodes) -> str:
    """Returns BGR from -1 to 1, (batch, 3, height, width). Padding is exactly 0."""
    bgr = op.Gather(op.Transpose("pixels", perm=[0, 3, 1, 2]), [2, 1, 0], axis=1)
    result = op.Sub(op.Div(op.Cast(bgr, to=TensorProto.FLOAT), 127.5), 1.0)
    for axis, shape in enumerate([(-1, 1), (-1,)]):
        places = op.Reshape(op.Range(0, op.Gather(op.Shape("pixels"), axis + 1), 1), shape)
        extent = op.Reshape(op.Gather("extents", axis, axis=1), [-1, 1, 1, 1])
        result = op.Mul(result, op.Cast(op.Less(places, extent), to=TensorProto.FLOAT))
    return result
