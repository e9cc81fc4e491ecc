"""PyTorch's operations, each routed to the library that runs it soonest on its device.

On a GPU, cuDNN makes a plan for each shape of convolution, and compiles some. cuBLAS and PyTorch's
own kernels need no plan. On a CPU, oneDNN is the fastest, but PyTorch does not always choose it.
"""

import threading
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import Any, cast

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

Ints = Sequence[int]

_CPU = torch.cpu.get_capabilities()
# PyTorch multiplies fp32 matrices with MKL, which leaves out AVX-512 on an AMD processor.
MKL_IS_SLOW = "AMD" in _CPU.get("cpu_name", "") and _CPU.get("avx512_f", False)
# Below this many multiplications for one matrix, calling oneDNN takes longer than it saves.
_SMALLEST_FOR_ONEDNN = 192**3
_SETTINGS = threading.RLock()  # Those of cuDNN belong to the whole process.
_ATTENTION_WITHOUT_PLANS = [
    SDPBackend.FLASH_ATTENTION,
    SDPBackend.EFFICIENT_ATTENTION,
    SDPBackend.MATH,
]


def predicting(device: torch.device) -> AbstractContextManager[None]:
    """Turns off gradients. On a GPU, fp32 also stays fp32, and attention needs no plans."""
    return _predicting_on_gpu() if device.type == "cuda" else torch.no_grad()


@contextmanager
def _predicting_on_gpu() -> Iterator[None]:
    convolutions = cast(Any, torch.backends.cudnn).conv
    with _SETTINGS, torch.no_grad(), sdpa_kernel(_ATTENTION_WITHOUT_PLANS):
        before, convolutions.fp32_precision = convolutions.fp32_precision, "ieee"
        try:
            yield
        finally:
            convolutions.fp32_precision = before


def compute_dtype(x: Tensor) -> torch.dtype:
    """Returns the type in which a matrix product of `x` runs: that of autocast, or its own."""
    kind = x.device.type
    return torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else x.dtype


def convolve(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    stride: Ints = (1, 1),
    padding: Ints = (0, 0),
    dilation: Ints = (1, 1),
    groups: int = 1,
) -> Tensor:
    """Returns `F.conv2d` of (batch, channels, height, width), which is best channels-last."""
    if x.is_cuda:
        return convolve_without_plans(x, weight, bias, stride, padding, dilation, groups)
    if weight.shape[2:] == (1, 1) and not torch.compiler.is_compiling():
        # A dilation changes nothing here, but without one a single thread does not get oneDNN.
        dilation = (2, 2)
    return F.conv2d(x, weight, bias, stride, padding, dilation, groups)


def convolve_without_plans(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    stride: Ints,
    padding: Ints,
    dilation: Ints,
    groups: int,
) -> Tensor:
    """Returns a channels-last `F.conv2d`, as a matrix product or by PyTorch's depthwise kernel."""
    if groups == x.shape[1] > 1:
        # cuDNN takes over if the strides of either tensor look channels-last.
        x, weight = (t.contiguous().view(-1).view(t.shape) for t in (x, weight))
        mixed = F.conv2d(x, weight, bias, stride, padding, dilation, groups)
        return mixed.contiguous(memory_format=torch.channels_last)

    patches, weight = x.permute(0, 2, 3, 1), weight.permute(0, 2, 3, 1)
    if any(padding):
        patches = F.pad(patches, (0, 0, padding[1], padding[1], padding[0], padding[0]))
    if (*weight.shape[1:3], *stride) != (1, 1, 1, 1):
        for axis, size, step, gap in zip((1, 2), weight.shape[1:3], stride, dilation, strict=True):
            patches = patches.unfold(axis, (size - 1) * gap + 1, step)[..., ::gap]
        # The result is (batch, height, width, groups * kernel height * kernel width * channels).
        patches = patches.unflatten(3, (groups, -1)).movedim(4, -1).flatten(3)
    if groups == 1:
        return F.linear(patches.contiguous(), weight.flatten(1), bias).permute(0, 3, 1, 2)
    matrices = weight.flatten(1).unflatten(0, (groups, -1))
    mixed = torch.einsum("bhwgi,goi->bhwgo", patches.unflatten(3, (groups, -1)), matrices)
    mixed = mixed.flatten(3) if bias is None else mixed.flatten(3) + bias.to(mixed.dtype)
    return mixed.permute(0, 3, 1, 2)


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """Returns `F.linear` of (batch, frames, dim), for a layer that may be very wide."""
    if not _prefers_onednn(x, x.numel() * len(weight)) or len(x) == 1:
        return F.linear(x, weight, bias)
    image = x.flatten().view(len(x), 1, *x.shape[1:]).permute(0, 3, 1, 2)
    kernel = weight.view(len(weight), 1, 1, -1).permute(0, 3, 1, 2)
    return convolve(image, kernel, bias).permute(0, 2, 3, 1).flatten(1, 2)


def multiply(left: Tensor, right: Tensor) -> Tensor:
    """Returns `torch.bmm` of (count, rows, inner) and (count, inner, columns)."""
    count, rows, inner = left.shape
    if not _prefers_onednn(left, rows * inner * right.shape[2]):
        return left @ right
    image, kernel = right.contiguous().view(1, count * inner, 1, -1), left.reshape(-1, inner, 1, 1)
    return convolve(image, kernel, None, groups=count).view(count, rows, -1)


def _prefers_onednn(x: Tensor, multiplications: int) -> bool:
    if torch.compiler.is_compiling() or torch.is_autocast_enabled("cpu"):
        return False
    is_large = multiplications >= _SMALLEST_FOR_ONEDNN
    return MKL_IS_SLOW and x.is_cpu and x.dtype == torch.float32 and is_large


def gelu(x: Tensor) -> Tensor:
    """Returns `F.gelu`. oneDNN's is twice as fast as PyTorch's, but only gets contiguous input."""
    return F.gelu(x) if x.is_contiguous() else F.gelu(x.movedim(1, -1)).movedim(-1, 1)


def layer_norm(
    x: Tensor, shape: Ints, weight: Tensor | None, bias: Tensor | None, eps: float
) -> Tensor:
    """Returns `F.layer_norm` in the type of `x`. Its statistics are in fp32 all the same.

    On a GPU, autocast would return fp32, and all that follows would move twice the bytes.
    """
    weight, bias = (None if t is None else t.to(x.dtype) for t in (weight, bias))
    if not (x.is_cuda and torch.is_autocast_enabled("cuda")):
        return F.layer_norm(x, shape, weight, bias, eps)
    with torch.autocast("cuda", enabled=False):
        return F.layer_norm(x, shape, weight, bias, eps)


def attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None = None,
    causal: bool = False,
    scale: float | None = None,
) -> Tensor:
    """Returns `F.scaled_dot_product_attention` of (batch, heads, tokens, dim)."""
    if not (query.is_cpu and torch.is_autocast_enabled("cpu")):
        return F.scaled_dot_product_attention(query, key, value, mask, 0.0, causal, scale=scale)
    with torch.autocast("cpu", enabled=False):  # In bf16, it is up to six times slower on a CPU.
        mixed = attention(query.float(), key.float(), value.float(), mask, causal, scale)
    return mixed.to(query.dtype)
