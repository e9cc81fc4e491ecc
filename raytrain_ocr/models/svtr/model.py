"""SVTR and SVTRv2, which recognise text lines and are trained with CTC.

SVTR (Du et al., 2022): https://arxiv.org/abs/2205.00159
SVTRv2 (Du et al., 2024): https://arxiv.org/abs/2411.15858
"""

import math
from typing import Any

import torch
from torch import Tensor, nn

from raytrain_ocr.data.loading.batch import Images
from raytrain_ocr.data.loading.canvas import Size
from raytrain_ocr.models.svtr.family import SvtrConfig
from raytrain_ocr.models.svtr.heads import HEADS
from raytrain_ocr.models.svtr.rectifier import Rectifier
from raytrain_ocr.networks.ctc.recognizer import CtcRecognizer
from raytrain_ocr.networks.layers import (
    Attention,
    Block,
    Conv,
    LayerNorm,
    LocalAttention,
    Repeated,
    conv_unit,
)
from raytrain_ocr.networks.recognizer import Features
from raytrain_ocr.text.vocab import Vocabulary

STEM_STRIDE = 4


class Svtr(CtcRecognizer):
    """An optional rectifier, an encoder, a head that makes frames, and a linear classifier."""

    is_proven = True

    def __init__(self, config: SvtrConfig, vocab: Vocabulary) -> None:
        super().__init__(config, vocab)
        self.rectifier: nn.Module = nn.Identity()
        if config.rectifier:
            self.rectifier = Rectifier(config.rectifier, config.image.channels)
        self.encoder = Encoder(config)
        self.head = HEADS[config.head](config)
        self.dropout = nn.Dropout(config.dropout)
        dim = config.dims[-1] if config.head == "columns" else config.out_dim
        self.classifier = nn.Linear(dim, vocab.classes)
        self.register_load_state_dict_pre_hook(_drop_guidance)

    def encode(self, images: Images) -> Features:
        """Returns the frames, (batch, frames, dim)."""
        grid = self.encoder(self.rectifier(self.normalize(images)))
        return (self.dropout(self.head(grid, self.frames(images.pixels.shape[2]))),)

    def frames(self, width: int) -> int:
        config = self.config
        width = config.rectifier.size[1] if config.rectifier else width
        if config.frames:
            return math.ceil(config.frames * width / _largest_input(config)[1])
        stride = STEM_STRIDE * math.prod(horizontal for _, horizontal in config.strides)
        return math.ceil(width / stride / (2 if config.head == "context" else 1))

    def how_to_add_frames(self, canvas: Size) -> str:
        if self.config.frames:
            return "raise model.frames"
        if self.config.rectifier:
            return "widen model.rectifier.size"
        return super().how_to_add_frames(canvas)

    def onnx_graph(self) -> Any:
        from raytrain_ocr.models.svtr.graph import svtr_graph

        return svtr_graph(self)


def _drop_guidance(model: Svtr, weights: dict[str, Tensor], *_: Any) -> None:
    """Earlier releases could store a second decoder, which took no part in prediction."""
    for name in [name for name in weights if name.startswith("guidance.")]:
        del weights[name]


def _largest_input(config: SvtrConfig) -> Size:
    """Returns the largest height and width that the encoder can receive."""
    heights, widths = zip(*config.image.sizes, strict=True)
    return config.rectifier.size if config.rectifier else (max(heights), max(widths))


class Encoder(nn.Module):
    """A convolutional stem, then stages of mixing blocks with a strided convolution between."""

    def __init__(self, config: SvtrConfig) -> None:
        super().__init__()
        dims = config.dims
        self.stem = nn.Sequential(
            conv_unit(config.image.channels, dims[0] // 2, stride=2),
            conv_unit(dims[0] // 2, dims[0], stride=2),
        )
        grid = [math.ceil(side / STEM_STRIDE) for side in _largest_input(config)]
        self.positions = None
        if config.positions:
            self.positions = nn.Parameter(0.02 * torch.randn(*grid, dims[0]))

        blocks = enumerate(config.mixers)
        self.stages = nn.Sequential()
        for stage, depth in enumerate(config.depths):
            layers = [_build_block(config, stage, *next(blocks)) for _ in range(depth)]
            if stage < len(config.strides):
                merge = Conv(dims[stage], dims[stage + 1], stride=config.strides[stage])
                layers.append(nn.Sequential(merge, LayerNorm(dims[stage + 1])))
            self.stages.append(nn.Sequential(*layers))
        self.norm = LayerNorm(dims[-1], 1e-6) if config.norm == "pre" else nn.Identity()
        self.apply(_initialize)

    def forward(self, pixels: Tensor) -> Tensor:
        """Maps (batch, height, width, channels) to a smaller grid, (batch, rows, columns, dim)."""
        x = self.stem(pixels)
        if self.positions is not None:
            x = x + self.positions[: x.shape[1], : x.shape[2]].to(x.dtype)
        return self.norm(self.stages(x))


class Residual(Repeated):
    """A convolution with BatchNorm and no MLP. On a CPU, this block learns the most per second."""

    def __init__(self, dim: int, window: Size) -> None:
        super().__init__()
        self.branch = conv_unit(dim, dim, window)

    def forward(self, x: Tensor) -> Tensor:
        """Keeps the shape of `x`, (batch, height, width, dim)."""
        return x + self.branch(x)


def _build_block(config: SvtrConfig, stage: int, index: int, kind: str) -> nn.Module:
    """Builds the encoder's block number `index`, counted over all stages."""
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
