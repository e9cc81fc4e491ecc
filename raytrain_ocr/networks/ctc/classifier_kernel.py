"""The classifier and its log-softmax in Triton, for only the classes in each label.

The logits are computed tile by tile and never stored. The backward pass computes them again.
"""

from typing import Any

import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from torch import Tensor, nn

from raytrain_ocr.networks.operations import compute_dtype

# The frames and the classes in a tile, and the features that are multiplied at a time.
_ROWS, _COLUMNS, _DEPTH = tl.constexpr(64), tl.constexpr(128), tl.constexpr(32)


def label_log_probs(frames: Tensor, classifier: nn.Linear, ids: Tensor) -> Tensor:
    """Returns the log-probabilities of some classes, (batch, frames, count), in fp32.

    Args:
        frames: (batch, frames, dim).
        classifier: Maps dim to all classes.
        ids: (batch, count), the classes to return for each sample.
    """
    dtype = compute_dtype(frames)
    # Classes of probability 0 pad the last tile. They also align the matrices for tensor cores.
    padding = -classifier.out_features % _COLUMNS.value
    # Features of 0 make the depth a multiple of 16, so that one binary serves every model.
    deeper = -classifier.in_features % 16
    frames = F.pad(frames, (0, deeper)) if deeper else frames
    weight = F.pad(classifier.weight.to(dtype), (0, deeper, 0, padding))
    bias = F.pad(classifier.bias.float(), (0, padding), value=-torch.inf)
    with torch.autocast(frames.device.type, enabled=False):
        return _LabelLogProbs.apply(frames.to(dtype).contiguous(), weight, bias, ids)


class _LabelLogProbs(torch.autograd.Function):
    """Computes `label_log_probs` from a weight and a bias that are padded to whole tiles."""

    @staticmethod
    def forward(ctx: Any, frames: Tensor, weight: Tensor, bias: Tensor, ids: Tensor) -> Tensor:
        batch, length, dim = frames.shape
        grid = _tiles(batch * length, len(weight))
        by_tile = bias.new_empty(batch, length, grid[1])
        _log_sums[grid](frames, weight, bias, by_tile, batch * length, dim)
        log_sums = by_tile.logsumexp(2, keepdim=True)
        logits = torch.baddbmm(bias[ids][:, None], frames.float(), weight[ids].float().mT)
        log_probs = logits - log_sums
        ctx.save_for_backward(frames, weight, bias, ids, log_sums, log_probs)
        return log_probs

    @staticmethod
    def backward(ctx: Any, *grad_outputs: Tensor) -> tuple[Tensor, Tensor, Tensor, None]:
        (grad_output,) = grad_outputs
        frames, weight, bias, ids, log_sums, log_probs = ctx.saved_tensors
        batch, length, dim = frames.shape
        scales = -grad_output.sum(2, keepdim=True)
        grad_logits = frames.new_empty(batch, length, len(weight))
        _scaled_softmax[_tiles(batch * length, len(weight))](
            frames, weight, bias, log_sums, scales, grad_logits, batch * length, dim
        )
        # Two large terms cancel in the label's columns, so those are rounded only after the sum.
        same_class = (ids[:, :, None] == ids[:, None, :]).float()
        grad_labels = torch.baddbmm(log_probs.exp() * scales, grad_output, same_class)
        grad_logits.scatter_(2, ids[:, None].expand_as(grad_labels), grad_labels.to(frames.dtype))
        grad_weight = grad_logits.flatten(0, 1).T @ frames.flatten(0, 1)
        return grad_logits @ weight, grad_weight, grad_logits.sum((0, 1), dtype=torch.float32), None


def _tiles(rows: int, classes: int) -> tuple[int, int]:
    """Returns the launch grid, which has one program for each tile."""
    return triton.cdiv(rows, _ROWS.value), classes // _COLUMNS.value


@triton.jit
def _tile(
    frames: tl.tensor, weight: tl.tensor, bias: tl.tensor, rows: tl.tensor, dim: tl.tensor
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Returns this program's rows, its columns, and their logits in fp32."""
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
        # With TF32, the log-sum would not agree with the label's logits, which are in fp32.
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
    """Writes each row's log-sum-exp over one tile to `by_tile`, (rows, tiles)."""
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
    """Writes each row's softmax times its scale to `result`, (rows, classes)."""
    row, column, logits = _tile(frames, weight, bias, rows, dim)
    valid = row < rows
    softmax = tl.exp(logits - tl.load(log_sums + row, valid, 0.0)[:, None])
    scaled = softmax * tl.load(scales + row, valid, 0.0)[:, None]
    cells = row[:, None] * (tl.num_programs(1) * _COLUMNS) + column[None, :]
    tl.store(result + cells, scaled.to(result.dtype.element_ty), valid[:, None])
