"""Shorthands for graphs that are built operator by operator.

These graphs are not traced from PyTorch, because most of their shapes depend on the pixels.
"""

from typing import Any

from numpy.typing import NDArray
from onnx import TensorProto
from onnxscript import OpBuilder, ir

Value = Any  # A tensor of the graph.


def constant(op: OpBuilder, array: NDArray) -> Value:
    return op.Constant(value=ir.tensor(array))


def as_int(op: OpBuilder, x: Value) -> Value:
    return op.Cast(x, to=TensorProto.INT64)


def as_float(op: OpBuilder, x: Value) -> Value:
    return op.Cast(x, to=TensorProto.FLOAT)


def length(op: OpBuilder, x: Value, axis: int = 0) -> Value:
    """Returns the size of an axis, as (1,)."""
    return op.Shape(x, start=axis, end=axis + 1)


def indices(op: OpBuilder, x: Value, axis: int = 0) -> Value:
    """Returns the indices along an axis."""
    return op.Range(0, op.Squeeze(length(op, x, axis)), 1)


def previous(op: OpBuilder, x: Value, axis: int = 0) -> Value:
    """Shifts `x` by one along an axis, and puts 0 first."""
    return op.Slice(op.Pad(x, [1, 0], None, [axis]), [0], [-1], [axis])


def starts_token(op: OpBuilder, paths: Value, axis: int = 0) -> Value:
    """Returns whether each frame of a CTC path is neither a blank nor a repeat."""
    return op.And(op.Greater(paths, 0), op.Not(op.Equal(paths, previous(op, paths, axis))))
