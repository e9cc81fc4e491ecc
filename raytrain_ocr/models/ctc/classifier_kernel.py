"""The classifier and its log-softmax in Triton, for the few classes that a label holds.

The logits are made tile by tile and never stored. The backward pass makes them again.
"""

from typing import Any

import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from torch import Tensor, nn

# A tile's frames and classes, and the features that are multiplied at a time.
_ROWS, _COLUMNS, _DEPTH = tl.constexpr(64), tl.constexpr(128), tl.constexpr(32)


def own_log_probs(frames: Tensor, classifier: nn.Linear, own: Tensor) -> Tensor:
    """(batch, frames, count) in fp32, for each sample's classes in `own`, of (batch, count)."""
    kind = frames.device.type
    dtype = torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else frames.dtype
    # Impossible classes fill the last tile. They also align the matrices for tensor cores.
    spare = -classifier.out_features % _COLUMNS.value
    weight = F.pad(classifier.weight.to(dtype), (0, 0, 0, spare))
    bias = F.pad(classifier.bias.float(), (0, spare), value=-torch.inf)
    with torch.autocast(kind, enabled=False):
        return _OwnLogProbs.apply(frames.to(dtype).contiguous(), weight, bias, own)


class _OwnLogProbs(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, frames: Tensor, weight: Tensor, bias: Tensor, own: Tensor) -> Tensor:
        batch, length, dim = frames.shape
        grid = _tiles(batch * length, len(weight))
        by_tile = bias.new_empty(batch, length, grid[1])
        _log_sums[grid](frames, weight, bias, by_tile, batch * length, dim)
        log_sums = by_tile.logsumexp(2, keepdim=True)
        logits = torch.baddbmm(bias[own][:, None], frames.float(), weight[own].float().mT)
        log_probs = logits - log_sums
        context.save_for_backward(frames, weight, bias, own, log_sums, log_probs)
        return log_probs

    @staticmethod
    def backward(context: Any, *outer: Tensor) -> tuple[Tensor, Tensor, Tensor, None]:
        frames, weight, bias, own, log_sums, log_probs = context.saved_tensors
        batch, length, dim = frames.shape
        scales = -outer[0].sum(2, keepdim=True)
        of_logits = frames.new_empty(batch, length, len(weight))
        _scaled_softmax[_tiles(batch * length, len(weight))](
            frames, weight, bias, log_sums, scales, of_logits, batch * length, dim
        )
        # In a label's own columns two large terms cancel, so they are rounded only after that.
        same_class = (own[:, :, None] == own[:, None, :]).float()
        mended = torch.baddbmm(log_probs.exp() * scales, outer[0], same_class)
        of_logits.scatter_(2, own[:, None].expand_as(mended), mended.to(frames.dtype))
        of_weight = of_logits.flatten(0, 1).T @ frames.flatten(0, 1)
        return of_logits @ weight, of_weight, of_logits.sum((0, 1), dtype=torch.float32), None


def _tiles(rows: int, classes: int) -> tuple[int, int]:
    return triton.cdiv(rows, _ROWS.value), classes // _COLUMNS.value


@triton.jit
def _tile(
    frames: tl.tensor, weight: tl.tensor, bias: tl.tensor, rows: tl.tensor, dim: tl.tensor
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """This program's rows, its columns, and their logits in fp32."""
    row = tl.program_id(0).to(tl.int64) * _ROWS + tl.arange(0, _ROWS)
    column = tl.program_id(1) * _COLUMNS + tl.arange(0, _COLUMNS)
    logits = tl.zeros((_ROWS, _COLUMNS), tl.float32)
    for start in range(0, dim, _DEPTH):
        feature = start + tl.arange(0, _DEPTH)
        inside = (row[:, None] < rows) & (feature[None, :] < dim)
        left = tl.load(frames + row[:, None] * dim + feature[None, :], inside, 0.0)
        right = tl.load(
            weight + column[None, :] * dim + feature[:, None], feature[:, None] < dim, 0.0
        )
        # With TF32, a sum would not agree with the label's own columns.
        logits = tl.dot(left, right, logits, input_precision="ieee")
    return row, column, logits + tl.load(bias + column)[None, :]


@triton.jit(do_not_specialize=["rows"])
def _log_sums(
    frames: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    by_tile: tl.tensor,
    rows: tl.tensor,
    dim: tl.tensor,
) -> None:
    row, _, logits = _tile(frames, weight, bias, rows, dim)
    top = tl.max(logits, 1)
    log_sum = top + tl.log(tl.sum(tl.exp(logits - top[:, None]), 1))
    tl.store(by_tile + row * tl.num_programs(1) + tl.program_id(1), log_sum, row < rows)


@triton.jit(do_not_specialize=["rows"])
def _scaled_softmax(
    frames: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    log_sums: tl.tensor,
    scales: tl.tensor,
    result: tl.tensor,
    rows: tl.tensor,
    dim: tl.tensor,
) -> None:
    row, column, logits = _tile(frames, weight, bias, rows, dim)
    real = row < rows
    softmax = tl.exp(logits - tl.load(log_sums + row, real, 0.0)[:, None])
    scaled = softmax * tl.load(scales + row, real, 0.0)[:, None]
    cells = row[:, None] * (tl.num_programs(1) * _COLUMNS) + column[None, :]
    tl.store(result + cells, scaled.to(result.dtype.element_ty), real[:, None])
