"""SVTR (Du et al., 2022) and SVTRv2 (Du et al., 2024): text lines, trained with CTC."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from raytrain_ocr.config import SvtrConfig
from raytrain_ocr.data.batch import Images, Labels
from raytrain_ocr.data.canvas import Size
from raytrain_ocr.models.ctc import best_path, ctc_losses, frames_needed
from raytrain_ocr.models.layers import (
    Attention,
    Block,
    Conv,
    LocalAttention,
    Repeated,
    conv_unit,
)
from raytrain_ocr.models.recognizer import Features, Loss, Prediction, Recognizer
from raytrain_ocr.vocab import Vocabulary

STEM_STRIDE = 4


class Svtr(Recognizer):
    def __init__(self, config: SvtrConfig, vocab: Vocabulary) -> None:
        super().__init__(config.image, vocab)
        self.config = config
        self.encoder = Encoder(config)
        dim = config.dims[-1]
        self.head = PoolHead(config) if config.head == "pool" else ColumnHead(dim)
        self.dropout = nn.Dropout(config.dropout)
        self.classifier = nn.Linear(config.out_dim if config.head == "pool" else dim, vocab.classes)

    def encode(self, images: Images) -> Features:
        grid = self.encoder(self.normalize(images))
        frames = self.head(grid, self.frames(images.pixels.shape[2]))
        return (self.classifier(self.dropout(frames)),)

    def loss(self, features: Features, labels: Labels) -> Loss:
        return Loss((ctc_losses(features[0], labels) * labels.weights).sum(), labels.weights.sum())

    def decode(self, features: Features) -> list[Prediction]:
        return best_path(features[0], self.vocab)

    def frames(self, width: int) -> int:
        if self.config.frames:
            widest = max(width for _, width in self.image.sizes)
            return math.ceil(self.config.frames * width / widest)
        return math.ceil(width / STEM_STRIDE / math.prod(x for _, x in self.config.strides))

    def too_long(self, ids: list[int], canvas: Size) -> str | None:
        needed, frames = frames_needed(ids), self.frames(canvas[1])
        if needed <= frames:
            return None
        if self.config.frames:
            fix = "raise model.frames"
        elif canvas[1] < max(width for _, width in self.image.sizes):
            fix = "raise model.image.widen"
        else:
            fix = "put a wider size in model.image.sizes"
        return f"CTC needs {needed} frames for it and has {frames}; for more, {fix}"

    def chance_loss(self, canvas: Size) -> float:
        return self.frames(canvas[1]) * math.log(self.vocab.classes)


class Encoder(nn.Module):
    def __init__(self, config: SvtrConfig) -> None:
        super().__init__()
        dims = config.dims
        self.stem = nn.Sequential(
            conv_unit(config.image.channels, dims[0] // 2, stride=2),
            conv_unit(dims[0] // 2, dims[0], stride=2),
        )
        grid = [
            math.ceil(max(side) / STEM_STRIDE) for side in zip(*config.image.sizes, strict=True)
        ]
        self.positions = None
        if config.positions:
            self.positions = nn.Parameter(0.02 * torch.randn(*grid, dims[0]))

        blocks = enumerate(config.mixers)
        self.stages = nn.Sequential()
        for stage, depth in enumerate(config.depths):
            layers = [_block(config, stage, *next(blocks)) for _ in range(depth)]
            if stage < len(config.strides):
                merge = Conv(dims[stage], dims[stage + 1], stride=config.strides[stage])
                layers.append(nn.Sequential(merge, nn.LayerNorm(dims[stage + 1])))
            self.stages.append(nn.Sequential(*layers))
        self.norm = nn.LayerNorm(dims[-1], 1e-6) if config.norm == "pre" else nn.Identity()
        self.apply(_initialize)

    def forward(self, pixels: Tensor) -> Tensor:
        x = self.stem(pixels)
        if self.positions is not None:
            x = x + self.positions[: x.shape[1], : x.shape[2]]
        return self.norm(self.stages(x))


class Residual(Repeated):
    """A convolution with BatchNorm and no MLP. On a CPU it learns the most per second."""

    def __init__(self, dim: int, window: Size) -> None:
        super().__init__()
        self.branch = conv_unit(dim, dim, window)

    def forward(self, x: Tensor) -> Tensor:
        return x + self.branch(x)


def _block(config: SvtrConfig, stage: int, index: int, kind: str) -> nn.Module:
    dim, heads, window = config.dims[stage], config.heads[stage], config.windows[stage]
    if kind == "residual":
        return Residual(dim, window)
    mixer: nn.Module
    if kind == "global":
        mixer = Attention(dim, heads)
    elif kind == "local":
        mixer = LocalAttention(dim, heads, window)
    else:
        count = 2 if kind == "conv2" else 1
        mixer = nn.Sequential(*(Conv(dim, dim, window, groups=heads) for _ in range(count)))
    drop_path = config.drop_path * index / max(len(config.mixers) - 1, 1)
    return Block(dim, mixer, config.mlp_ratio, drop_path, post_norm=config.norm == "post")


def _initialize(module: nn.Module) -> None:
    if isinstance(module, nn.Linear):
        nn.init.normal_(module.weight, std=0.02)
        nn.init.zeros_(module.bias)
    elif isinstance(module, nn.Conv2d):
        nn.init.kaiming_normal_(module.weight, mode="fan_out")


def _to_frames(columns: Tensor, frames: int) -> Tensor:
    """(batch, width, dim) to (batch, frames, dim)."""
    if columns.shape[1] == frames:
        return columns
    return F.adaptive_avg_pool1d(columns.transpose(1, 2), frames).transpose(1, 2)


class PoolHead(nn.Module):
    """SVTR's: the mean of each column."""

    def __init__(self, config: SvtrConfig) -> None:
        super().__init__()
        self.project = nn.Linear(config.dims[-1], config.out_dim, bias=False)

    def forward(self, grid: Tensor, frames: int) -> Tensor:
        return F.hardswish(self.project(_to_frames(grid.mean(1), frames)))


class ColumnHead(nn.Module):
    """SVTRv2's: a block along each row, then one learned query picks from each column."""

    def __init__(self, dim: int) -> None:
        super().__init__()
        heads = dim // 32 if dim % 32 == 0 else 1
        self.rows = Block(dim, Attention(dim, heads, bias=False), mlp_ratio=4, eps=1e-5)
        self.key_value = nn.Linear(dim, 2 * dim)
        self.query = nn.Parameter(0.02 * torch.randn(dim))

    def forward(self, grid: Tensor, frames: int) -> Tensor:
        keys, values = self.key_value(self.rows(grid.flatten(0, 1)).view(grid.shape)).chunk(2, -1)
        weights = (keys * self.query).sum(-1, keepdim=True).softmax(1)
        return _to_frames((weights * values).sum(1), frames)
