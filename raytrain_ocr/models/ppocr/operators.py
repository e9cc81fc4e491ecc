"""The operators of a `Network`, in PyTorch. Images are (batch, channels, height, width).

Shapes are Python lists and not tensors, so that a CUDA graph never has to read one.
"""

import math
import operator
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from raytrain_ocr.networks.operations import attention, convolve, gelu, layer_norm

Ints = list[int] | tuple[int, ...]


def _conv(
    x: Tensor,
    weight: Tensor,
    bias: Tensor,
    strides: Ints = (1, 1),
    dilations: Ints = (1, 1),
    group: int = 1,
    pads: Ints = (0, 0, 0, 0),
    auto_pad: str = "NOTSET",
) -> Tensor:
    span = [(size - 1) * step + 1 for size, step in zip(weight.shape[2:], dilations, strict=True)]
    x, padding = _padded(x, span, strides, pads, auto_pad, 0.0)
    return convolve(x, weight, bias, strides, padding, dilations, group)


def _max_pool(
    x: Tensor,
    kernel_shape: Ints,
    strides: Ints = (1, 1),
    pads: Ints = (0, 0, 0, 0),
    auto_pad: str = "NOTSET",
    ceil_mode: int = 0,
    dilations: Ints = (1, 1),
    storage_order: int = 0,
) -> Tensor:
    x, padding = _padded(x, kernel_shape, strides, pads, auto_pad, -math.inf)
    is_stem = (*kernel_shape, *strides, *padding, *dilations) == (2, 2, 1, 1, 0, 0, 1, 1)
    if is_stem and not x.requires_grad:
        # PyTorch's operator takes four times as long, since it writes indices for the gradient.
        x = torch.maximum(x[:, :, 1:], x[:, :, :-1])
        return torch.maximum(x[..., 1:], x[..., :-1])
    return F.max_pool2d(x, kernel_shape, strides, padding, dilations, bool(ceil_mode))


def _average_pool(
    x: Tensor,
    kernel_shape: Ints,
    strides: Ints = (1, 1),
    pads: Ints = (0, 0, 0, 0),
    auto_pad: str = "NOTSET",
    ceil_mode: int = 0,
    count_include_pad: int = 0,
) -> Tensor:
    x, padding = _padded(x, kernel_shape, strides, pads, auto_pad, 0.0)
    return F.avg_pool2d(x, kernel_shape, strides, padding, bool(ceil_mode), bool(count_include_pad))


def _padded(
    x: Tensor, kernel: Ints, strides: Ints, pads: Ints, auto_pad: str, value: float
) -> tuple[Tensor, Ints]:
    """Applies uneven padding. Even padding is returned, since the operator adds it for free."""
    before, after = list(pads[:2]), list(pads[2:])
    if auto_pad.startswith("SAME"):
        sides = zip(x.shape[2:], kernel, strides, strict=True)
        totals = [k - 1 if s == 1 else max(k - 1 - (size - 1) % s, 0) for size, k, s in sides]
        before, after = [t // 2 for t in totals], [t - t // 2 for t in totals]
        if auto_pad == "SAME_LOWER":
            before, after = after, before
    if before == after:
        return x, before
    return F.pad(x, (before[1], after[1], before[0], after[0]), value=value), (0, 0)


def _pad(x: Tensor, pads: Ints, value: float | None = 0.0, mode: str = "constant") -> Tensor:
    pairs = zip(pads[: x.ndim], pads[x.ndim :], strict=True)
    return F.pad(x, [side for pair in reversed(list(pairs)) for side in pair], mode, value)


def _slice(
    x: Tensor, starts: Ints, ends: Ints, axes: Ints | None = None, steps: Ints | None = None
) -> Tensor:
    index = [slice(None)] * x.ndim
    for i, axis in enumerate(axes or range(len(starts))):
        index[axis] = slice(starts[i], ends[i], steps[i] if steps else 1)
    return x[tuple(index)]


def _reshape(x: Tensor, shape: Ints, allowzero: int = 0) -> Tensor:
    return x.reshape([x.shape[axis] if size == 0 else size for axis, size in enumerate(shape)])


def _unsqueeze(x: Tensor, axes: Ints) -> Tensor:
    for axis in sorted(axis % (x.ndim + len(axes)) for axis in axes):
        x = x.unsqueeze(axis)
    return x


def _split(x: Tensor, split: Ints | None = None, *, axis: int = 0, parts: int, part: int) -> Tensor:
    return (x.split(list(split), axis) if split else x.chunk(parts, axis))[part]


def _channel_affine(x: Tensor, factor: Tensor, term: Tensor) -> Tensor:
    """A BatchNorm with fixed statistics."""
    return torch.addcmul(term, x.movedim(1, -1), factor).movedim(-1, 1)


def _hard_sigmoid(x: Tensor, alpha: float = 0.2, beta: float = 0.5) -> Tensor:
    if beta == 0.5 and math.isclose(alpha, 1 / 6, rel_tol=1e-6):
        return F.hardsigmoid(x)
    return (x * alpha + beta).clamp(0, 1)


def _mean(x: Tensor, axes: Ints, keepdims: int = 1, noop_with_empty_axes: int = 0) -> Tensor:
    if x.ndim == 4 and list(axes) == [2, 3] and keepdims:
        # Otherwise the gradient would not be channels-last, and adding it would transpose it.
        return x.movedim(1, -1).mean((1, 2), keepdim=True).movedim(-1, 1)
    return x.mean(list(axes), keepdim=bool(keepdims))


def _layer_norm(
    x: Tensor,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    epsilon: float = 1e-5,
    axis: int = -1,
    stash_type: int = 1,
) -> Tensor:
    return layer_norm(x, x.shape[axis:], weight, bias, epsilon)


def _attention(query: Tensor, transposed_key: Tensor, value: Tensor, scale: float) -> Tensor:
    return attention(query, transposed_key.mT, value, scale=scale)


def _on_sizes(function: Callable[[int, int], int]) -> Callable[[Ints, Ints], list[int]]:
    return lambda these, those: list(map(function, these, those))


OPERATORS: dict[str, Callable[..., Any]] = {
    "Add": operator.add,
    "Attention": _attention,
    "AveragePool": _average_pool,
    "ChannelAffine": _channel_affine,
    "Clip": lambda x, min=None, max=None: x.clamp(min, max),
    "Concat": lambda *parts, axis: torch.cat(parts, axis),
    "Conv": _conv,
    "Div": operator.truediv,
    "Erf": torch.erf,
    "Flatten": lambda x, axis=1: x.reshape(math.prod(x.shape[:axis]), -1),
    "Gather": lambda x, index, axis=0: x[(slice(None),) * (axis % x.ndim) + (index,)],
    "Gelu": gelu,
    "GlobalAveragePool": lambda x: _mean(x, (2, 3)),
    "HardSigmoid": _hard_sigmoid,
    "HardSwish": F.hardswish,
    "LayerNormalization": _layer_norm,
    "Linear": F.linear,
    "MatMul": torch.matmul,
    "MaxPool": _max_pool,
    "Mul": operator.mul,
    "Pad": _pad,
    "Pow": operator.pow,
    "ReduceMean": _mean,
    "Relu": F.relu,
    "Reshape": _reshape,
    "Sigmoid": torch.sigmoid,
    "Slice": _slice,
    "Softmax": lambda x, axis=-1: x.softmax(axis),
    "Split": _split,
    "Sqrt": torch.sqrt,
    "Squeeze": lambda x, axes: x.squeeze(tuple(axes)),
    "Sub": operator.sub,
    "Swish": F.silu,
    "Tanh": torch.tanh,
    "Transpose": lambda x, perm: x.permute(perm),
    "Unsqueeze": _unsqueeze,
    # These return a list of sizes.
    "Shape": lambda x, start=0, end=None: list(x.shape[start:end]),
    "ShapeAdd": _on_sizes(operator.add),
    "ShapeConcat": lambda *shapes, axis: [size for shape in shapes for size in shape],
    "ShapeDiv": _on_sizes(operator.floordiv),
    "ShapeGather": lambda shape, indices, axis=0: [shape[index] for index in indices],
    "ShapeMul": _on_sizes(operator.mul),
    "ShapeSlice": lambda shape, starts, ends, *_, **__: shape[starts[0] : ends[0]],
    "ShapeSub": _on_sizes(operator.sub),
}
