"""Describes a PP-OCR network as data, from which PyTorch and ONNX Runtime can each run it."""

from typing import Any, NamedTuple

from pydantic import BaseModel, PositiveInt

INPUT = "x"
# The names of the weights in a checkpoint.
ENCODER_WEIGHT, CLASSIFIER = "encoder.weights.{}", ("classifier.weight", "classifier.bias")
# Names and attributes follow ONNX (https://onnx.ai/onnx/operators/), apart from the fused
# operators. Those whose names begin with `Shape` return a list of sizes.
OPERATOR_NAMES = frozenset(
    {
        *("Attention", "ChannelAffine", "Linear", "Swish"),
        *("Add", "AveragePool", "Clip", "Concat", "Conv", "Div", "Erf", "Flatten", "Gather"),
        *("Gelu", "GlobalAveragePool", "HardSigmoid", "HardSwish", "LayerNormalization", "MatMul"),
        *("MaxPool", "Mul", "Pad", "Pow", "ReduceMean", "Relu", "Reshape", "Sigmoid", "Slice"),
        *("Softmax", "Split", "Sqrt", "Squeeze", "Sub", "Tanh", "Transpose", "Unsqueeze"),
        *("Shape", "ShapeAdd", "ShapeConcat", "ShapeDiv", "ShapeGather", "ShapeMul"),
        *("ShapeSlice", "ShapeSub"),
    }
)


class Operation(NamedTuple):
    operator: str  # One of OPERATOR_NAMES.
    # A string names INPUT, a weight (`w0`) or the result of an earlier operation (`y0`).
    # Anything else is a constant.
    arguments: list[Any]
    attributes: dict[str, Any]


class Graph(BaseModel):
    """What `model.definition` holds for a PP-OCR model. The last operation gives the result."""

    weights: list[list[PositiveInt]]  # Their shapes, in the order of their first use.
    # Each weight is stored divided by its scale, so that all have the same typical size. Otherwise
    # no learning rate suits them all, since folding a BatchNorm changes a size up to 100 times.
    scales: list[float]
    operations: list[Operation]
    height: PositiveInt  # That of the input.
    dim: PositiveInt  # The features of each frame.
    stride: PositiveInt  # The pixels of width for each frame.
