"""Self-attention within a window, in Triton. It reads the packed queries, keys and values in place.

It needs no mask, and its gradient is packed too. The softmax is that of FlashAttention-2 (Dao,
2023: https://arxiv.org/abs/2307.08691). Positions are numbered column by column, so that the keys
of a tile of queries are one range.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

# A program owns so many positions, and visits so many others at a time.
_TILE, _STEP = tl.constexpr(64), tl.constexpr(32)
_LOG_ZERO = tl.constexpr(-1e30)  # It is finite, so that subtracting it from itself gives no NaN.
_SIZES = ["height", "width", "up", "across"]  # One binary serves all their values.


@torch.library.custom_op("raytrain_ocr::window_attention", mutates_args=())
def window_attention(
    qkv: Tensor, bias: Tensor | None, heads: int, up: int, across: int
) -> tuple[Tensor, Tensor]:
    """Lets each position attend to those at most `up` rows and `across` columns away.

    Args:
        qkv: (batch, height, width, 3 * heads * dim). `dim` is 16, 32 or 64.
        bias: One that `qkv` has already, detached. It gets its gradient without another pass.

    Returns:
        The mixed values, (batch, height, width, heads * dim), and each softmax's log-sum.
    """
    mixed, log_sums = _outputs(qkv, bias, heads)
    _launch(_forward, qkv, mixed, log_sums, window=(heads, up, across))
    return mixed, log_sums


@window_attention.register_fake
def _outputs(qkv: Tensor, bias: Tensor | None, heads: int, *_: int) -> tuple[Tensor, Tensor]:
    *grid, channels = qkv.shape
    return qkv.new_empty(*grid, channels // 3), qkv.new_empty(*grid, heads, dtype=torch.float32)


@torch.library.custom_op("raytrain_ocr::window_attention_backward", mutates_args=())
def _gradient(
    qkv: Tensor, mixed: Tensor, log_sums: Tensor, grad: Tensor, heads: int, up: int, across: int
) -> tuple[Tensor, Tensor]:
    """Returns the gradient of `qkv`, and its sum over each tile."""
    results = _gradients(qkv)
    _launch(_backward, qkv, mixed, log_sums, grad, *results, window=(heads, up, across))
    return results


@_gradient.register_fake
def _gradients(qkv: Tensor, *_: object) -> tuple[Tensor, Tensor]:
    tiles = qkv.shape[0] * _tiles(qkv)
    return qkv.new_empty(qkv.shape), qkv.new_empty(tiles, qkv.shape[3], dtype=torch.float32)


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    ctx.save_for_backward(inputs[0], *output)
    ctx.window = inputs[2:]
    ctx.mark_non_differentiable(output[1])


def _differentiate(ctx: Any, grad: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
    of_qkv, sums = _gradient(*ctx.saved_tensors, grad, *ctx.window)
    return of_qkv, sums.sum(0) if ctx.needs_input_grad[1] else None, None, None, None


window_attention.register_autograd(_differentiate, setup_context=_save)


def _tiles(qkv: Tensor) -> int:
    """Returns the number of tiles in one sample."""
    return (qkv.shape[1] * qkv.shape[2] + _TILE.value - 1) // _TILE.value


def _launch(kernel: Any, *tensors: Tensor, window: tuple[int, int, int]) -> None:
    (batch, height, width, channels), (heads, up, across) = tensors[0].shape, window
    programs = batch * heads * _tiles(tensors[0])
    sizes = height, width, up, across, heads, channels // (3 * heads)
    kernel[(programs,)](*(tensor.contiguous() for tensor in tensors), *sizes)


@triton.jit
def _own_tile(
    height: tl.tensor, width: tl.tensor, across: tl.tensor, HEADS: tl.constexpr
) -> tuple[tl.tensor, ...]:
    """Returns this program's sample, head and positions, and the range that their windows span."""
    tiles, program = tl.cdiv(height * width, _TILE), tl.program_id(0)
    first, line = program % tiles * _TILE, program // tiles
    begin = tl.maximum(first // height - across, 0) * height
    end = tl.minimum((first + _TILE - 1) // height + across + 1, width) * height
    return (line // HEADS).to(tl.int64), line % HEADS, first + tl.arange(0, _TILE), begin, end


@triton.jit
def _locate(
    positions: tl.tensor, sample: tl.tensor, height: tl.tensor, width: tl.tensor
) -> tuple[tl.tensor, ...]:
    """Returns the rows, the columns, the indices in memory, and which positions exist."""
    row, column = positions % height, positions // height
    return row, column, (sample * height + row) * width + column, column < width


@triton.jit
def _cells(index: tl.tensor, slot: tl.tensor, SLOTS: tl.constexpr, DIM: tl.constexpr) -> tl.tensor:
    """Returns the offsets, (positions, DIM), of one slot in a tensor of (positions, SLOTS, DIM)."""
    return (index[:, None] * SLOTS + slot) * DIM + tl.arange(0, DIM)[None, :]


@triton.jit
def _near(these: tl.tensor, those: tl.tensor, most: tl.tensor) -> tl.tensor:
    return tl.abs(these[:, None] - those[None, :]) <= most


@triton.jit(do_not_specialize=_SIZES)
def _forward(
    qkv: tl.tensor,
    mixed: tl.tensor,
    log_sums: tl.tensor,
    height: tl.tensor,
    width: tl.tensor,
    up: tl.tensor,
    across: tl.tensor,
    HEADS: tl.constexpr,
    DIM: tl.constexpr,
) -> None:
    sample, head, positions, begin, end = _own_tile(height, width, across, HEADS)
    row, column, index, exists = _locate(positions, sample, height, width)
    query = tl.load(qkv + _cells(index, head, 3 * HEADS, DIM), exists[:, None], 0.0)
    top, total = tl.full((_TILE,), _LOG_ZERO, tl.float32), tl.zeros((_TILE,), tl.float32)
    result = tl.zeros((_TILE, DIM), tl.float32)
    for start in range(begin, end, _STEP):
        rows, columns, others, exist = _locate(start + tl.arange(0, _STEP), sample, height, width)
        cells = qkv + _cells(others, head, 3 * HEADS, DIM)
        key = tl.load(cells + HEADS * DIM, exist[:, None], 0.0)
        value = tl.load(cells + 2 * HEADS * DIM, exist[:, None], 0.0)
        allowed = _near(row, rows, up) & _near(column, columns, across) & exist[None, :]
        scores = tl.where(allowed, tl.dot(query, tl.trans(key)) * DIM**-0.5, _LOG_ZERO)
        # What a row gathers before its first allowed key is multiplied by 0 when that key comes.
        new_top = tl.maximum(top, tl.max(scores, 1))
        weights, decay = tl.exp(scores - new_top[:, None]), tl.exp(top - new_top)
        top, total = new_top, total * decay + tl.sum(weights, 1)
        result = tl.dot(weights.to(value.dtype), value, result * decay[:, None])
    tl.store(mixed + _cells(index, head, HEADS, DIM), result / total[:, None], exists[:, None])
    tl.store(log_sums + index * HEADS + head, top + tl.log(total), exists)


@triton.jit
def _load_all(
    qkv: tl.tensor,
    mixed: tl.tensor,
    log_sums: tl.tensor,
    grad: tl.tensor,
    index: tl.tensor,
    exists: tl.tensor,
    head: tl.tensor,
    HEADS: tl.constexpr,
    DIM: tl.constexpr,
) -> tuple[tl.tensor, ...]:
    """Returns the queries, keys, values, gradients, log-sums and gradients times results."""
    cells, inside = qkv + _cells(index, head, 3 * HEADS, DIM), exists[:, None]
    pulled = tl.load(grad + _cells(index, head, HEADS, DIM), inside, 0.0)
    result = tl.load(mixed + _cells(index, head, HEADS, DIM), inside, 0.0)
    return (
        tl.load(cells, inside, 0.0),
        tl.load(cells + HEADS * DIM, inside, 0.0),
        tl.load(cells + 2 * HEADS * DIM, inside, 0.0),
        pulled,
        tl.load(log_sums + index * HEADS + head, exists, 0.0),
        tl.sum(pulled.to(tl.float32) * result.to(tl.float32), 1),
    )


@triton.jit(do_not_specialize=_SIZES)
def _backward(
    qkv: tl.tensor,
    mixed: tl.tensor,
    log_sums: tl.tensor,
    grad: tl.tensor,
    result: tl.tensor,
    tile_sums: tl.tensor,
    height: tl.tensor,
    width: tl.tensor,
    up: tl.tensor,
    across: tl.tensor,
    HEADS: tl.constexpr,
    DIM: tl.constexpr,
) -> None:
    """A window is symmetric, so one loop finds a tile's three gradients without atomic sums."""
    sample, head, positions, begin, end = _own_tile(height, width, across, HEADS)
    row, column, index, exists = _locate(positions, sample, height, width)
    query, key, value, pulled, log_sum, mean = _load_all(
        qkv, mixed, log_sums, grad, index, exists, head, HEADS, DIM
    )
    of_query, of_key = tl.zeros((_TILE, DIM), tl.float32), tl.zeros((_TILE, DIM), tl.float32)
    of_value = tl.zeros((_TILE, DIM), tl.float32)
    for start in range(begin, end, _STEP):
        rows, columns, others, exist = _locate(start + tl.arange(0, _STEP), sample, height, width)
        queries, keys, values, pulls, other_sums, means = _load_all(
            qkv, mixed, log_sums, grad, others, exist, head, HEADS, DIM
        )
        allowed = _near(row, rows, up) & _near(column, columns, across) & exist[None, :]
        # The tile's own queries, with the keys of the others.
        scores = tl.dot(query, tl.trans(keys)) * DIM**-0.5 - log_sum[:, None]
        weights = tl.exp(tl.where(allowed, scores, _LOG_ZERO))
        slopes = weights * (tl.dot(pulled, tl.trans(values)) - mean[:, None])
        of_query = tl.dot(slopes.to(keys.dtype), keys, of_query)
        # Its own keys, with their queries.
        scores = tl.dot(key, tl.trans(queries)) * DIM**-0.5 - other_sums[None, :]
        weights = tl.exp(tl.where(allowed, scores, _LOG_ZERO))
        of_value = tl.dot(weights.to(pulls.dtype), pulls, of_value)
        slopes = weights * (tl.dot(value, tl.trans(pulls)) - means[None, :])
        of_key = tl.dot(slopes.to(queries.dtype), queries, of_key)
    gradients = of_query * DIM**-0.5, of_key * DIM**-0.5, of_value
    tiles = tl.cdiv(height * width, _TILE)
    tile = sample * tiles + tl.program_id(0) % tiles
    for part in tl.static_range(3):
        slot, gradient = part * HEADS + head, tl.where(exists[:, None], gradients[part], 0.0)
        tl.store(result + _cells(index, slot, 3 * HEADS, DIM), gradient, exists[:, None])
        tl.store(
            tile_sums + (tile * 3 * HEADS + slot) * DIM + tl.arange(0, DIM), tl.sum(gradient, 0)
        )
