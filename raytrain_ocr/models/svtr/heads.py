"""The heads that turn SVTR's 2D grid of features into a sequence of CTC frames."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from raytrain_ocr.models.svtr.family import SvtrConfig
from raytrain_ocr.networks.layers import Attention, Block, Pair, conv_unit


def _to_frames(columns: Tensor, frames: int) -> Tensor:
    """Pools (batch, width, dim) to (batch, frames, dim)."""
    if columns.shape[1] == frames:
        return columns
    return F.adaptive_avg_pool1d(columns.transpose(1, 2), frames).transpose(1, 2)


class PoolHead(nn.Module):
    """SVTR's head, which takes the mean of each column."""

    def __init__(self, config: SvtrConfig) -> None:
        super().__init__()
        self.project = nn.Linear(config.dims[-1], config.out_dim, bias=False)

    def forward(self, grid: Tensor, frames: int) -> Tensor:
        """Maps (batch, height, width, dim) to (batch, frames, out_dim)."""
        return F.hardswish(self.project(_to_frames(grid.mean(1), frames)))


class ColumnHead(nn.Module):
    """SVTRv2's feature rearrangement module (https://arxiv.org/abs/2411.15858).

    A transformer block runs along each row. Then one learned query attends to each column.
    """

    def __init__(self, config: SvtrConfig) -> None:
        super().__init__()
        dim = config.dims[-1]
        heads = dim // 32 if dim % 32 == 0 else 1
        self.rows = Block(dim, Attention(dim, heads, bias=False), mlp_ratio=4, eps=1e-5)
        self.key_value = nn.Linear(dim, 2 * dim)
        self.query = nn.Parameter(0.02 * torch.randn(dim))

    def forward(self, grid: Tensor, frames: int) -> Tensor:
        """Maps (batch, height, width, dim) to (batch, frames, dim)."""
        keys, values = self.key_value(self.rows(grid.flatten(0, 1)).view(grid.shape)).chunk(2, -1)
        weights = (keys * self.query).sum(-1, keepdim=True).softmax(1)
        return _to_frames((weights * values).sum(1), frames)


class ContextHead(nn.Module):
    """The head of OpenOCR's Chinese SVTRv2.

    It makes half as many frames, and merges them with the output of a small transformer.
    """

    def __init__(self, config: SvtrConfig) -> None:
        super().__init__()
        dim, hidden, thin = config.dims[-1], config.context_dim, max(config.dims[-1] // 8, 1)

        def unit(inputs: int, outputs: int, kernel: Pair = (1, 1)) -> nn.Module:
            return conv_unit(inputs, outputs, kernel, activation=nn.SiLU)

        self.narrow = nn.Sequential(unit(dim, thin, (1, 3)), unit(thin, hidden))
        self.blocks = nn.Sequential(
            *(
                Block(hidden, Attention(hidden, heads=8), 2, eps=1e-5, activation=nn.SiLU)
                for _ in range(config.context_depth)
            )
        )
        self.norm, self.widen = nn.LayerNorm(hidden, 1e-6), unit(hidden, dim)
        self.merge = nn.Sequential(unit(2 * dim, thin, (1, 3)), unit(thin, config.out_dim))

    def forward(self, grid: Tensor, frames: int) -> Tensor:
        """Maps (batch, height, width, dim) to (batch, frames, out_dim)."""
        row = _to_frames(grid.mean(1), frames)[:, None]
        context = self.widen(self.norm(self.blocks(self.narrow(row))))
        return self.merge(torch.cat([row, context], 3))[:, 0]


HEADS = {"pool": PoolHead, "columns": ColumnHead, "context": ContextHead}
