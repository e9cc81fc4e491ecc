"""A transformer decoder with gated attention outputs, a gated MLP and a key-value cache.

The transformer (Vaswani et al., 2017): https://arxiv.org/abs/1706.03762
The gated MLP, GEGLU (Shazeer, 2020): https://arxiv.org/abs/2002.05202
"""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from raytrain_ocr.models.vit.family import VitConfig
from raytrain_ocr.networks.layers import DropPath, Repeated, attend, split_heads


def sinusoids(count: int, dim: int) -> Tensor:
    """Returns (count, dim) sinusoidal positions, with periods from a few positions to all."""
    frequencies = torch.logspace(0, -1, dim // 2, base=2 * count)
    angles = torch.arange(count)[:, None] * frequencies
    return torch.cat([angles.sin(), angles.cos()], 1)


@dataclass
class LayerCache:
    """One layer's keys and values. Each tensor is (rows, heads, positions, head_dim)."""

    image_keys: Tensor  # One row for each image.
    image_values: Tensor
    keys: Tensor  # One row for each hypothesis. It has more positions than are filled.
    values: Tensor

    def store(
        self, position: Tensor, key: Tensor, value: Tensor
    ) -> tuple[Tensor, Tensor, Tensor | None]:
        """Stores one position. Returns all keys, all values and a mask of the filled positions.

        The unfilled positions are returned too, because a CUDA graph needs fixed shapes.
        """
        self.keys.index_copy_(2, position, key)
        self.values.index_copy_(2, position, value)
        filled = torch.arange(self.keys.shape[2], device=position.device) <= position
        return self.keys, self.values, filled[None, None, None]

    def grow(self, positions: int) -> None:
        padding = (0, 0, 0, positions)
        self.keys, self.values = F.pad(self.keys, padding), F.pad(self.values, padding)

    def keep_hypotheses(self, rows: Tensor) -> None:
        self.keys, self.values = self.keys[rows], self.values[rows]

    def keep_images(self, rows: Tensor) -> None:
        self.image_keys, self.image_values = self.image_keys[rows], self.image_values[rows]


class DecoderLayer(Repeated):
    """Causal self-attention, cross-attention to the patches, and an MLP."""

    def __init__(self, config: VitConfig) -> None:
        super().__init__()
        dim, inner = config.dim, config.heads * config.head_dim
        hidden = max(int(dim * config.mlp_ratio), 1)
        self.heads = config.heads
        self.self_norm, self.image_norm, self.mlp_norm = (nn.LayerNorm(dim) for _ in range(3))
        self.self_qkv = nn.Linear(dim, 3 * inner, bias=False)
        self.self_out = nn.Linear(inner, 2 * dim)
        self.image_query = nn.Linear(dim, inner, bias=False)
        self.image_key_value = nn.Linear(dim, 2 * inner, bias=False)
        self.image_out = nn.Linear(inner, 2 * dim)
        self.mlp_in, self.mlp_out = nn.Linear(dim, 2 * hidden), nn.Linear(hidden, dim)
        self.drop_path = DropPath(config.drop_path)

    def forward(self, x: Tensor, patches: Tensor, attention_mask: Tensor) -> Tensor:
        """Keeps the shape of `x`, (batch, length, dim). `patches` is (batch, patches, dim)."""
        query, key, value = split_heads(self.self_qkv(self.self_norm(x)), 3, self.heads)
        x = x + self.drop_path(F.glu(self.self_out(attend(query, key, value, causal=True))))
        keys, values = split_heads(self.image_key_value(patches), 2, self.heads)
        return self._cross_attention(x, keys, values, attention_mask)

    def new_cache(self, patches: Tensor, width: int) -> LayerCache:
        """Returns a cache with the patches' keys and values, for `width` hypotheses per image."""
        keys, values = split_heads(self.image_key_value(patches), 2, self.heads)
        empty = keys.new_zeros(len(patches) * width, self.heads, 0, keys.shape[3])
        return LayerCache(keys.contiguous(), values.contiguous(), empty, empty)

    def step(
        self, x: Tensor, position: Tensor, cache: LayerCache, attention_mask: Tensor
    ) -> Tensor:
        """Runs the newest position only. Keeps the shape of `x`, (images, hypotheses, dim).

        The hypotheses of one image share its cross-attention keys and values.
        """
        qkv = self.self_qkv(self.self_norm(x)).flatten(0, 1)[:, None]
        query, key, value = split_heads(qkv, 3, self.heads)
        mixed = attend(query, *cache.store(position, key, value))
        x = x + F.glu(self.self_out(mixed)).view(x.shape)
        return self._cross_attention(x, cache.image_keys, cache.image_values, attention_mask)

    def _cross_attention(
        self, x: Tensor, keys: Tensor, values: Tensor, attention_mask: Tensor
    ) -> Tensor:
        """Runs the cross-attention and then the MLP. Keeps the shape of `x`."""
        (query,) = split_heads(self.image_query(self.image_norm(x)), 1, self.heads)
        attended = attend(query, keys, values, attention_mask[:, None, None])
        x = x + self.drop_path(F.glu(self.image_out(attended)))
        hidden, gate = self.mlp_in(self.mlp_norm(x)).chunk(2, -1)
        return x + self.drop_path(self.mlp_out(hidden * F.gelu(gate)))


class Decoder(nn.Module):
    """The network that predicts the next token. `BeamSearchDecoder` makes text with it."""

    def __init__(self, config: VitConfig, classes: int) -> None:
        super().__init__()
        self.embedding = nn.Embedding(classes, config.dim)
        nn.init.normal_(self.embedding.weight, std=0.5)
        # The start token takes one position more than the longest label.
        self.positions = nn.Parameter(0.5 * sinusoids(config.max_tokens + 1, config.dim))
        self.layers = [DecoderLayer(config) for _ in range(config.decoder_depth)]
        self.blocks = nn.ModuleList(self.layers)
        self.norm = nn.LayerNorm(config.dim)
        self.classifier = nn.Linear(config.dim, classes)

    def forward(self, tokens: Tensor, patches: Tensor, attention_mask: Tensor) -> Tensor:
        """Returns the logits of the token after each of `tokens`, (batch, length, classes).

        Args:
            tokens: (batch, length), beginning with the start token.
            patches: (batch, patches, dim).
            attention_mask: (batch, patches), False for padding.
        """
        x = self.embedding(tokens) + self.positions[: tokens.shape[1]]
        for layer in self.layers:
            x = layer(x, patches, attention_mask)
        return self.classifier(self.norm(x))

    def step(
        self, tokens: Tensor, position: Tensor, caches: list[LayerCache], attention_mask: Tensor
    ) -> Tensor:
        """Returns the logits of the next token, (images, hypotheses, classes).

        Args:
            tokens: (images, hypotheses), the newest token of each hypothesis.
            position: (1,). It is a tensor on the device, so that a CUDA graph sees it change.
            caches: One for each layer. They are updated.
            attention_mask: (images, patches), False for padding.
        """
        x = self.embedding(tokens) + self.positions[position]
        for layer, cache in zip(self.layers, caches, strict=True):
            x = layer.step(x, position, cache, attention_mask)
        return self.classifier(self.norm(x))
