"""SVTR as an ONNX graph. Code that branches on a size is replaced by code for every size."""

from copy import deepcopy

import onnx
import torch
from torch import Tensor, nn

from raytrain_ocr.data.loading.batch import Images
from raytrain_ocr.models.svtr.model import Svtr
from raytrain_ocr.networks.layers import Block, LocalAttention, attend, split_heads
from raytrain_ocr.networks.tracing import image_inputs, trace


def svtr_graph(model: Svtr) -> onnx.ModelProto:
    return trace(_SvtrLogits(model), image_inputs(model.image), ["logits"])


class _SvtrLogits(nn.Module):
    """A copy of an SVTR that can be traced with dynamic sizes."""

    def __init__(self, model: Svtr) -> None:
        super().__init__()
        self.model = model = deepcopy(model)
        for block in list(model.modules()):
            if isinstance(block, Block) and isinstance(block.mixer, LocalAttention):
                block.mixer = _MaskedAttention(block.mixer)

    def forward(self, pixels: Tensor, extents: Tensor) -> Tensor:
        """Maps (batch, height, width, channels) and (batch, 2) to (batch, frames, classes)."""
        model = self.model
        grid = model.encoder(model.rectifier(model.normalize(Images(pixels, extents))))
        # A head does not pool if it is asked for one frame per column, so `_pool` does it instead.
        if model.config.head == "columns":
            frames = self._pool(model.head(grid, grid.shape[2]), pixels.shape[2])
        else:
            row = self._pool(grid.mean(1), pixels.shape[2])
            frames = model.head(row[:, None], row.shape[1])
        return model.classifier(frames)

    def _pool(self, columns: Tensor, width: int) -> Tensor:
        """Pools (batch, columns, dim) to (batch, frames, dim).

        ONNX has no adaptive average pooling, so this multiplies by a matrix.
        """
        if not self.model.config.frames and self.model.config.head != "context":
            return columns
        count, frames = columns.shape[1], self.model.frames(width)
        frame, column = torch.arange(frames)[:, None], torch.arange(count)
        overlaps = ((column + 1) * frames > frame * count) & (column * frames < (frame + 1) * count)
        return (overlaps / overlaps.sum(1, keepdim=True)) @ columns


class _MaskedAttention(nn.Module):
    """`LocalAttention` with one full mask in place of its strips."""

    def __init__(self, local: LocalAttention) -> None:
        super().__init__()
        self.local = local

    def forward(self, x: Tensor) -> Tensor:
        """Keeps the shape of `x`, (batch, height, width, dim)."""
        local, (height, width) = self.local, x.shape[1:3]
        rows, columns = (
            (torch.arange(side)[:, None] - torch.arange(side)).abs() <= radius
            for side, radius in zip((height, width), local.radius, strict=True)
        )
        allowed = (rows[:, None, :, None] & columns[:, None]).flatten(2).flatten(0, 1)
        query, key, value = split_heads(local.qkv(x.flatten(1, 2)), 3, local.heads)
        return local.proj(attend(query, key, value, allowed)).view(x.shape)
