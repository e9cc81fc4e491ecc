"""Building blocks. Activations are (batch, height, width, channels) throughout."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from raytrain_ocr.networks.operations import attention, convolve, layer_norm

Pair = tuple[int, int]
Activation = type[nn.Module]


class Repeated(nn.Module):
    """Marks a block that a network repeats. Each is compiled alone, and they share the code."""

    compile_cost = 1  # How long it takes to compile, relative to a transformer block.


def freeze(module: nn.Module, share: float) -> None:
    """Stops training the first `share` of the module's weight tensors."""
    parameters = list(module.parameters())
    for parameter in parameters[: round(share * len(parameters))]:
        parameter.requires_grad_(False)


class Conv(nn.Conv2d):
    """A convolution with "same" padding on (batch, height, width, channels).

    The permutations copy nothing, because the convolution sees a channels-last tensor.
    """

    def __init__(
        self,
        inputs: int,
        outputs: int,
        kernel: Pair = (3, 3),
        stride: Pair = (1, 1),
        groups: int = 1,
        bias: bool = True,
    ) -> None:
        padding = (kernel[0] // 2, kernel[1] // 2)
        super().__init__(inputs, outputs, kernel, stride, padding, groups=groups, bias=bias)

    def forward(self, x: Tensor) -> Tensor:
        """Maps (batch, height, width, inputs) to (batch, new height, new width, outputs)."""
        # Training repeats its few shapes, so there cuDNN's plans are worth making.
        function: Any = torch.conv2d if x.is_cuda and self.training else convolve
        options = self.stride, self.padding, self.dilation, self.groups
        return function(x.permute(0, 3, 1, 2), self.weight, self.bias, *options).permute(0, 2, 3, 1)


class LayerNorm(nn.LayerNorm):
    def forward(self, x: Tensor) -> Tensor:
        """Keeps the type of `x`, so that a residual stream in half precision stays so."""
        return layer_norm(x, self.normalized_shape, self.weight, self.bias, self.eps)


class BatchNorm(nn.BatchNorm2d):
    def forward(self, x: Tensor) -> Tensor:
        """Normalises (batch, height, width, channels), and keeps the shape."""
        return super().forward(x.permute(0, 3, 1, 2)).permute(0, 2, 3, 1)


def conv_unit(
    inputs: int,
    outputs: int,
    kernel: Pair = (3, 3),
    stride: int = 1,
    activation: Activation = nn.GELU,
) -> nn.Module:
    """Returns a convolution followed by BatchNorm and an activation."""
    conv = Conv(inputs, outputs, kernel, (stride, stride), bias=False)
    return nn.Sequential(conv, BatchNorm(outputs), activation())


class DropPath(nn.Module):
    """Stochastic depth, which drops a residual branch for whole samples.

    Huang et al., 2016: https://arxiv.org/abs/1603.09382
    """

    keep: Tensor

    def __init__(self, rate: float) -> None:
        super().__init__()
        self.active = rate > 0
        # It is a tensor so that blocks with different drop rates compile to the same code.
        self.register_buffer("keep", torch.tensor(1 - rate), persistent=False)

    def forward(self, x: Tensor) -> Tensor:
        """Keeps the shape of `x`, (batch, ...)."""
        if not (self.training and self.active):
            return x
        kept = torch.rand(x.shape[0], *[1] * (x.ndim - 1), device=x.device) < self.keep
        return x * (kept / self.keep).to(x.dtype)


class Block(Repeated):
    """A mixer and an MLP, each with a residual connection and a LayerNorm."""

    def __init__(
        self,
        dim: int,
        mixer: nn.Module,
        mlp_ratio: float,
        drop_path: float = 0.0,
        post_norm: bool = False,
        eps: float = 1e-6,
        activation: Activation = nn.GELU,
    ) -> None:
        super().__init__()
        self.norm1, self.mixer = LayerNorm(dim, eps), mixer
        self.norm2, hidden = LayerNorm(dim, eps), max(int(dim * mlp_ratio), 1)
        self.mlp = nn.Sequential(nn.Linear(dim, hidden), activation(), nn.Linear(hidden, dim))
        self.drop_path, self.post_norm = DropPath(drop_path), post_norm

    def forward(self, x: Tensor, *mixer_args: Tensor) -> Tensor:
        """Keeps the shape of `x`, (batch, ..., dim). `mixer_args` go to the mixer."""
        if self.post_norm:
            x = self.norm1(x + self.drop_path(self.mixer(x, *mixer_args)))
            return self.norm2(x + self.drop_path(self.mlp(x)))
        x = x + self.drop_path(self.mixer(self.norm1(x), *mixer_args))
        return x + self.drop_path(self.mlp(self.norm2(x)))


def split_heads(x: Tensor, parts: int, heads: int) -> tuple[Tensor, ...]:
    """Splits (batch, tokens, parts * heads * dim) into `parts` of (batch, heads, tokens, dim)."""
    return tuple(part.transpose(1, 2) for part in x.unflatten(2, (parts, heads, -1)).unbind(2))


def attend(
    query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None = None, causal: bool = False
) -> Tensor:
    """Runs fused attention on (batch, heads, tokens, dim). Returns (batch, tokens, heads * dim)."""
    mixed = attention(query, key, value, mask, causal)
    return mixed.transpose(1, 2).flatten(2)


class Attention(nn.Module):
    """Multi-head self-attention (Vaswani et al., 2017: https://arxiv.org/abs/1706.03762)."""

    def __init__(self, dim: int, heads: int, inner: int | None = None, bias: bool = True) -> None:
        super().__init__()
        self.heads, self.fits_kernel = heads, (inner or dim) // heads in (16, 32, 64)
        self.use_kernel = False  # A long run turns on the Triton kernel, if it finds that faster.
        self.qkv = nn.Linear(dim, 3 * (inner or dim), bias=bias)
        self.proj = nn.Linear(inner or dim, dim)

    def forward(self, x: Tensor, mask: Tensor | None = None) -> Tensor:
        """Keeps the shape of `x`, (batch, ..., dim), whose middle dimensions are the positions.

        `mask` broadcasts to (batch, heads, positions, positions), and is True where attention is
        allowed.
        """
        if self.use_kernel and self.training and mask is None:
            line = x.flatten(1, -2)[:, None]
            return self._by_kernel(line, (0, line.shape[2])).view(x.shape)
        query, key, value = split_heads(self.qkv(x.flatten(1, -2)), 3, self.heads)
        return self.proj(attend(query, key, value, mask)).view(x.shape)

    def _by_kernel(self, x: Tensor, radius: Pair) -> Tensor:
        # This import is here because Triton may be missing.
        from raytrain_ocr.networks.attention_kernel import window_attention

        bias = self.qkv.bias
        qkv = F.linear(x, self.qkv.weight, None if bias is None else bias.detach())
        return self.proj(window_attention(qkv, bias, self.heads, *radius)[0])


class LocalAttention(Attention):
    """Self-attention within a window around each position: SVTR's local mixing.

    A wide line is cut into strips of columns. Each strip attends only to its own columns and to a
    halo on either side. The result equals that of a full mask, at a cost linear in the width.
    """

    STRIP = 8

    def __init__(self, dim: int, heads: int, window: Pair) -> None:
        super().__init__(dim, heads)
        self.radius = (window[0] // 2, window[1] // 2)

    def forward(self, x: Tensor, mask: Tensor | None = None) -> Tensor:
        """Keeps the shape of `x`, (batch, height, width, dim). `mask` is not used."""
        if self.use_kernel and self.training:
            return self._by_kernel(x, self.radius)
        batch, height, width, _ = x.shape
        if width <= 2 * (self.STRIP + 2 * self.radius[1]):
            allowed = self._window_mask(height, width, width, 0, x.device)
            return super().forward(x.transpose(1, 2), allowed).transpose(1, 2)

        halo, padding = self.radius[1], -width % self.STRIP
        # Each is (batch, heads, columns, height, head_dim).
        parts = self.qkv(x).unflatten(3, (3, self.heads, -1)).unbind(3)
        query, key, value = (part.permute(0, 3, 2, 1, 4) for part in parts)
        mixed = attention(
            _Strips.apply(query, self.STRIP, 0),
            _Strips.apply(key, self.STRIP, halo),
            _Strips.apply(value, self.STRIP, halo),
            self._window_mask(height, width, self.STRIP, halo, x.device),
        )
        mixed = mixed.reshape(batch, self.heads, width + padding, height, -1)[:, :, :width]
        return self.proj(mixed.permute(0, 3, 2, 1, 4).flatten(3))

    def _window_mask(
        self, height: int, width: int, strip: int, halo: int, device: torch.device
    ) -> Tensor:
        """Returns (1, strips, queries, keys). Positions are numbered column by column."""
        starts = torch.arange(0, width, strip, device=device)[:, None, None]
        query = starts + torch.arange(strip, device=device)[:, None]
        key = starts + torch.arange(-halo, strip + halo, device=device)
        # A query in the padding attends to itself. Otherwise its softmax would have no terms.
        valid = ((key >= 0) & (key < width)) | (key == query)
        columns = ((query - key).abs() <= self.radius[1]) & valid
        row = torch.arange(height, device=device)
        rows = (row[:, None] - row).abs() <= self.radius[0]
        allowed = columns[:, :, None, :, None] & rows[:, None, :]
        return allowed.flatten(3).flatten(1, 2)[None]


class _Strips(torch.autograd.Function):
    """Cuts (batch, heads, columns, height, dim) into (batch * heads, strips, positions, dim).

    The strips overlap by their halos. This backward pass is a few shifted sums. That of `unfold`
    works element by element, and uses atomic additions once it is compiled for a GPU.
    """

    @staticmethod
    def forward(ctx: Any, columns: Tensor, strip: int, halo: int) -> Tensor:
        ctx.sizes = (*columns.shape, strip, halo)
        batch, heads, width, height, dim = columns.shape
        padded = columns.new_zeros(batch, heads, width + -width % strip + 2 * halo, height, dim)
        padded[:, :, halo : halo + width] = columns
        column = height * dim
        cut = padded.view(batch * heads, -1).unfold(1, (strip + 2 * halo) * column, strip * column)
        return cut.unflatten(2, (-1, dim))

    @staticmethod
    def backward(ctx: Any, *grad_outputs: Tensor) -> tuple[Tensor, None, None]:
        (grad_output,) = grad_outputs
        batch, heads, width, height, dim, strip, halo = ctx.sizes
        count = grad_output.shape[1]
        pieces = grad_output.reshape(batch, heads, count, -1, height, dim).split(strip, 3)
        total = grad_output.new_zeros(batch, heads, count + len(pieces) - 1, strip, height, dim)
        for shift, piece in enumerate(pieces):
            total[:, :, shift : shift + count, : piece.shape[3]].add_(piece)
        return total.flatten(2, 3)[:, :, halo : halo + width], None, None
