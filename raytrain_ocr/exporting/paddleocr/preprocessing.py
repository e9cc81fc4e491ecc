"""Repeats `data/loading/canvas.py` inside the graph, for a line that is HEIGHT pixels high."""

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray
from onnx import TensorProto
from onnxscript import OpBuilder, ir

from raytrain_ocr.config import ImageConfig
from raytrain_ocr.data.images import should_rotate
from raytrain_ocr.data.loading.canvas import assign_buckets, extent_on
from raytrain_ocr.exporting.paddleocr import HEIGHT
from raytrain_ocr.exporting.paddleocr.operators import Value, as_float, as_int, constant

_GREY_FROM_BGR = np.array([0.114, 0.587, 0.299], np.float32)  # As in Pillow.
_PILLOW_FILTER = {"antialias": 1, "exclude_outside": 1}
_FILTERS: dict[str, dict[str, Any]] = {
    "auto": {"mode": "linear"},
    "linear": {"mode": "linear"},
    "bilinear": {"mode": "linear", **_PILLOW_FILTER},
    "bicubic": {"mode": "cubic", "cubic_coeff_a": -0.5, **_PILLOW_FILTER},
}


def place(op: OpBuilder, line: Value, width: Value, image: ImageConfig) -> tuple[Value, Value]:
    """Returns the network's inputs, `pixels` and `extents`, for a batch of one line.

    Args:
        op: Builds the graph.
        line: (1, 3, HEIGHT, width), BGR from -1 to 1, without padding.
        width: (1,).
        image: The `model.image` section of the config.
    """
    plans = _plans(image)
    plan = op.Gather(constant(op, plans), op.Squeeze(op.Sub(op.Min(width, len(plans)), 1)))
    extent, padding, samples, rotated = op.Split(as_int(op, plan), [2, 2, 1, 1], _outputs=4)
    if image.channels == 1:
        line = op.Conv(line, constant(op, _GREY_FROM_BGR.reshape(1, 3, 1, 1)))
    else:
        line = op.Gather(line, [2, 1, 0], axis=1)
    if image.rotation_ratio:
        line = _rotate_if(op, op.Greater(rotated, 0), line)
    size = op.Mul(extent, samples)
    line = op.Resize(line, None, None, size, axes=[2, 3], **_FILTERS[image.resample])
    if image.resample == "auto":
        rows, columns = op.Split(extent, [1, 1], _outputs=2)
        blocks = op.Concat([1, image.channels], rows, samples, columns, samples, axis=0)
        line = op.ReduceMean(op.Reshape(line, blocks), [3, 5], keepdims=0)
    levels = op.Clip(op.Round(op.Mul(op.Add(line, 1.0), 127.5)), 0.0, 255.0)
    canvas = op.Pad(levels, op.Concat([0, 0], padding, axis=0), None, [2, 3])
    pixels = op.Cast(op.Transpose(canvas, perm=[0, 2, 3, 1]), to=TensorProto.UINT8)
    # ONNX Runtime chooses faster convolutions if it knows the number of channels.
    return op.Reshape(pixels, [1, 0, 0, image.channels]), op.Unsqueeze(extent, [0])


def stretch(op: OpBuilder, width: Value, pixels: Value, extents: Value) -> Value:
    """Returns how many of the line's columns the whole canvas stands for, as (1,)."""
    columns = as_float(op, op.Mul(width, op.Shape(pixels, start=2, end=3)))
    return op.Div(columns, as_float(op, op.Gather(extents, 1, axis=1)))


def _plans(image: ImageConfig) -> NDArray[np.int16]:
    """Returns a row for each width from 1. The last row also serves all wider lines.

    A row holds the extent, the padding below and beside it, the samples along each side of a pixel,
    and whether to rotate. The mean of several samples stands in for OpenCV's area resampling.
    """
    widest = max(HEIGHT * width / height for height, width in image.sizes) / image.widen
    widths = np.arange(1, max(math.ceil(2 * widest), HEIGHT) + 1)
    buckets, rows = assign_buckets(np.full(len(widths), HEIGHT), widths, image), []
    for width, bucket in zip(widths.tolist(), buckets.tolist(), strict=True):
        rotated = bool(should_rotate(HEIGHT, width, image.rotation_ratio))
        size, canvas = (width, HEIGHT) if rotated else (HEIGHT, width), image.sizes[bucket]
        extent = extent_on(size[0], size[1] * image.widen, canvas, image)
        is_halved = image.resample == "auto" and max(np.divide(size, extent)) > 2
        rows.append([*extent, *np.subtract(canvas, extent), 1 + is_halved, rotated])
    return np.array(rows, np.int16)


def _rotate_if(op: OpBuilder, condition: Value, line: Value) -> Value:
    """Turns (1, channels, height, width) anticlockwise, as `np.rot90` does."""

    def rotated(op: OpBuilder) -> Value:
        turned = op.Transpose(line, perm=[0, 1, 3, 2], _outputs=["transposed"])
        return op.Slice(turned, [-1], [-HEIGHT - 1], [2], [-1])

    branch = op.builder.subgraph
    return op.If(
        condition,
        then_branch=branch(rotated, [], [ir.val("rotated", ir.DataType.FLOAT)]),
        else_branch=branch(lambda op: op.Identity(line), [], [ir.val("kept", ir.DataType.FLOAT)]),
    )
