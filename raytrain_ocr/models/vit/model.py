"""A ViT encoder and a transformer decoder, as in pix2tex. It maps images to token sequences.

ViT (Dosovitskiy et al., 2020): https://arxiv.org/abs/2010.11929
pix2tex: https://github.com/lukas-blecher/LaTeX-OCR
The auxiliary CTC loss (Kim et al., 2016): https://arxiv.org/abs/1609.06773
"""

import math
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from raytrain_ocr.data.loading.batch import Images, Labels
from raytrain_ocr.data.loading.canvas import Size
from raytrain_ocr.decoding.decoded import TextDecoder
from raytrain_ocr.decoding.language_model import LanguageModel
from raytrain_ocr.models.vit.beam_search import BeamSearchDecoder, beam_search
from raytrain_ocr.models.vit.decoder import Decoder, sinusoids
from raytrain_ocr.models.vit.family import VitConfig
from raytrain_ocr.networks.ctc.loss import classified_losses
from raytrain_ocr.networks.cuda_graph import CudaRecorder
from raytrain_ocr.networks.layers import Attention, Block, Conv, Repeated, conv_unit
from raytrain_ocr.networks.network import Loss
from raytrain_ocr.networks.recognizer import Features, Recognizer, over_token_limit
from raytrain_ocr.text.vocab import BLANK, Vocabulary


class Vit(Recognizer):
    """An encoder-decoder model. BLANK is both its start token and its end token."""

    is_proven = True

    def __init__(self, config: VitConfig, vocab: Vocabulary) -> None:
        super().__init__(config, vocab)
        self.cached_tokens = config.beam * config.max_tokens
        self.encoder = Encoder(config)
        self.decoder = Decoder(config, vocab.classes)
        self.ctc_classifier = nn.Linear(config.dim, vocab.classes) if config.ctc_weight else None

    def encode(self, images: Images) -> Features:
        """Returns the patches, (batch, patches, dim), and their mask, (batch, patches).

        Patches are numbered column by column. The mask is False for padding.
        """
        patch = self.config.patch
        attention_mask = images.mask()[:, ::patch, ::patch, 0].transpose(1, 2).flatten(1)
        return self.encoder(self.normalize(images), attention_mask), attention_mask

    def loss(self, features: Features, labels: Labels) -> Loss:
        """Returns the cross-entropy, summed over tokens.

        Label smoothing and the auxiliary CTC loss apply only in training.
        """
        patches = features[0]
        logits = self.decoder(F.pad(labels.ids, (1, 0), value=BLANK), *features)
        targets = F.pad(labels.ids, (0, 1), value=BLANK)
        smoothing = self.config.label_smoothing if self.training else 0.0
        losses = F.cross_entropy(
            logits.float().flatten(0, 1),
            targets.flatten(),
            reduction="none",
            label_smoothing=smoothing,
        )
        positions = torch.arange(targets.shape[1], device=targets.device)
        counted = (positions <= labels.lengths[:, None]) * labels.weights[:, None]
        total = (losses * counted.flatten()).sum()
        if self.ctc_classifier and self.training:
            # This loss only helps the encoder, so a label that is too long for CTC can skip it.
            auxiliary = classified_losses(
                patches,
                self.ctc_classifier,
                labels,
                skip_unalignable=True,
                use_kernels=self.use_kernels,
            )
            total = total + self.config.ctc_weight * (auxiliary * labels.weights).sum()
        return Loss(total, counted.sum())

    def build_decoder(self, language: LanguageModel | None = None) -> TextDecoder:
        return BeamSearchDecoder(self.decoder, self.config, self.vocab)

    def replayed_decoding(self, images: Images) -> Callable[[bool], object]:
        patches, attention_mask = (part[:16] for part in self.encode(images))
        limits = self.config.beam, min(self.config.max_tokens, 64)
        return lambda replayed: beam_search(
            self.decoder, patches, attention_mask, *limits, CudaRecorder() if replayed else None
        )

    def onnx_graph(self) -> Any:
        from raytrain_ocr.models.vit.graph import vit_graph

        return vit_graph(self)

    def export_difference(self, images: Images, exported: list[Tensor]) -> float:
        """Returns the largest difference in the mean log-probability of a text's tokens."""
        tokens, actual, _ = exported
        before = F.pad(tokens, (1, 0), value=BLANK)[:, :-1]
        logits = self.decoder(before, *self.encode(images))
        losses = F.cross_entropy(logits.mT, tokens, reduction="none")
        in_text = (before == BLANK).cumsum(1) == 1  # True up to and including the end token.
        return (((losses * in_text).sum(1) + actual).abs() / in_text.sum(1)).max().item()

    def too_long(self, ids: list[int], canvas: Size) -> str | None:
        return over_token_limit(ids, self.config.max_tokens)

    def uniform_loss(self, canvas: Size) -> float:
        # CTC's loss covers all patches, and is divided among a label's tokens: a few at least.
        patches_per_token = math.prod(canvas) / self.config.patch**2 / 4
        return super().uniform_loss(canvas) * (1 + self.config.ctc_weight * patches_per_token)


class Encoder(nn.Module):
    """Optional convolutions, a patch embedding, and transformer blocks."""

    def __init__(self, config: VitConfig) -> None:
        super().__init__()
        self.convolutions, channels = _build_convolutions(config)
        self.patch = config.patch // config.convolution_stride
        self.embed = nn.Linear(channels * self.patch**2, config.dim)
        rows, columns = (
            max(side) // config.patch for side in zip(*config.image.sizes, strict=True)
        )
        # The positions are learned. They start as sinusoids, so that neighbours start out similar.
        by_row = sinusoids(rows, config.dim // 2)[:, None].expand(-1, columns, -1)
        by_column = sinusoids(columns, config.dim // 2).expand(rows, -1, -1)
        self.positions = nn.Parameter(torch.cat([by_row, by_column], -1))
        inner = config.heads * config.head_dim
        self.blocks = nn.ModuleList(
            Block(
                config.dim,
                Attention(config.dim, config.heads, inner, bias=False),
                config.mlp_ratio,
                config.drop_path,
            )
            for _ in range(config.encoder_depth)
        )
        self.norm = nn.LayerNorm(config.dim)

    def forward(self, pixels: Tensor, attention_mask: Tensor) -> Tensor:
        """Maps (batch, height, width, channels) to (batch, patches, dim).

        `attention_mask` is (batch, patches), and False for padding.
        """
        x = self.convolutions(pixels)
        x = x.unflatten(2, (-1, self.patch)).unflatten(1, (-1, self.patch)).transpose(2, 3)
        x = self.embed(x.flatten(3))
        x = (x + self.positions[: x.shape[1], : x.shape[2]]).transpose(1, 2).flatten(1, 2)
        for block in self.blocks:
            x = block(x, attention_mask[:, None, None])
        return self.norm(x)


def _build_convolutions(config: VitConfig) -> tuple[nn.Module, int]:
    """Returns the layers before the patch embedding, and their channels. A pure ViT has none."""
    layers, channels = nn.Sequential(), config.image.channels
    for outputs in config.stem:
        layers.append(conv_unit(channels, outputs, stride=2))
        channels = outputs
    for stage, depth in enumerate(config.backbone):
        outputs = 4 * (config.stem[-1] if config.stem else 64) * 2**stage
        for index in range(depth):
            layers.append(Bottleneck(channels, outputs, stride=2 if stage and not index else 1))
            channels = outputs
    return layers, channels


class GroupNorm(nn.GroupNorm):
    def __init__(self, channels: int) -> None:
        super().__init__(math.gcd(32, channels), channels)

    def forward(self, x: Tensor) -> Tensor:
        """Normalises (batch, height, width, channels), and keeps the shape."""
        return super().forward(x.permute(0, 3, 1, 2)).permute(0, 2, 3, 1)


class Bottleneck(Repeated):
    """ResNet's bottleneck block (He et al., 2015: https://arxiv.org/abs/1512.03385).

    It uses GroupNorm (https://arxiv.org/abs/1803.08494), so the micro-batch size does not matter.
    """

    def __init__(self, inputs: int, outputs: int, stride: int) -> None:
        super().__init__()
        middle, strides, last_norm = outputs // 4, (stride, stride), GroupNorm(outputs)
        nn.init.zeros_(last_norm.weight)  # Each block then starts as its shortcut alone.
        self.branch = nn.Sequential(
            *(Conv(inputs, middle, (1, 1), bias=False), GroupNorm(middle), nn.ReLU()),
            *(Conv(middle, middle, (3, 3), strides, bias=False), GroupNorm(middle), nn.ReLU()),
            *(Conv(middle, outputs, (1, 1), bias=False), last_norm),
        )
        self.shortcut = nn.Sequential()
        if inputs != outputs or stride > 1:
            self.shortcut.extend([Conv(inputs, outputs, (1, 1), strides, bias=False)])
            self.shortcut.append(GroupNorm(outputs))

    def forward(self, x: Tensor) -> Tensor:
        """Maps (batch, height, width, inputs) to (batch, new height, new width, outputs)."""
        return F.relu(self.shortcut(x) + self.branch(x))
