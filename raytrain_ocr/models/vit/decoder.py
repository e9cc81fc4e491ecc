"""A transformer decoder with gated attention outputs, a gated MLP and a key-value cache."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from raytrain_ocr.config import VitConfig
from raytrain_ocr.models.layers import DropPath, Repeated, attend, split_heads


def sinusoids(count: int, dim: int) -> Tensor:
    """(count, dim): waves whose periods span from a few positions to all of them."""
    frequencies = torch.logspace(0, -1, dim // 2, base=2 * count)
    angles = torch.arange(count)[:, None] * frequencies
    return torch.cat([angles.sin(), angles.cos()], 1)


@dataclass
class LayerCache:
    """What one layer need not compute again. All are (rows, heads, positions, head_dim)."""

    image_keys: Tensor  # A row an image.
    image_values: Tensor
    keys: Tensor  # A row a hypothesis, with room for more positions than are filled.
    values: Tensor

    def store(
        self, position: Tensor, key: Tensor, value: Tensor
    ) -> tuple[Tensor, Tensor, Tensor | None]:
        """All keys and values, and a mask of the filled ones, so that no shape ever changes."""
        self.keys.index_copy_(2, position, key)
        self.values.index_copy_(2, position, value)
        filled = torch.arange(self.keys.shape[2], device=position.device) <= position
        return self.keys, self.values, filled[None, None, None]

    def grow(self, positions: int) -> None:
        room = (0, 0, 0, positions)
        self.keys, self.values = F.pad(self.keys, room), F.pad(self.values, room)

    def keep_hypotheses(self, rows: Tensor) -> None:
        self.keys, self.values = self.keys[rows], self.values[rows]

    def keep_images(self, rows: Tensor) -> None:
        self.image_keys, self.image_values = self.image_keys[rows], self.image_values[rows]


class DecoderLayer(Repeated):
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
        query, key, value = split_heads(self.self_qkv(self.self_norm(x)), 3, self.heads)
        x = x + self.drop_path(F.glu(self.self_out(attend(query, key, value, causal=True))))
        keys, values = split_heads(self.image_key_value(patches), 2, self.heads)
        return self._cross_attention(x, keys, values, attention_mask)

    def new_cache(self, patches: Tensor, width: int) -> LayerCache:
        keys, values = split_heads(self.image_key_value(patches), 2, self.heads)
        empty = keys.new_zeros(len(patches) * width, self.heads, 0, keys.shape[3])
        return LayerCache(keys.contiguous(), values.contiguous(), empty, empty)

    def step(
        self, x: Tensor, position: Tensor, cache: LayerCache, attention_mask: Tensor
    ) -> Tensor:
        """`x` is (images, hypotheses, dim): an image's hypotheses share its keys and values."""
        qkv = self.self_qkv(self.self_norm(x)).flatten(0, 1)[:, None]
        query, key, value = split_heads(qkv, 3, self.heads)
        mixed = attend(query, *cache.store(position, key, value))
        x = x + F.glu(self.self_out(mixed)).view(x.shape)
        return self._cross_attention(x, cache.image_keys, cache.image_values, attention_mask)

    def _cross_attention(
        self, x: Tensor, keys: Tensor, values: Tensor, attention_mask: Tensor
    ) -> Tensor:
        (query,) = split_heads(self.image_query(self.image_norm(x)), 1, self.heads)
        seen = attend(query, keys, values, attention_mask[:, None, None])
        x = x + self.drop_path(F.glu(self.image_out(seen)))
        hidden, gate = self.mlp_in(self.mlp_norm(x)).chunk(2, -1)
        return x + self.drop_path(self.mlp_out(hidden * F.gelu(gate)))


class Decoder(nn.Module):
    def __init__(self, config: VitConfig, classes: int) -> None:
        super().__init__()
        self.embedding = nn.Embedding(classes, config.dim)
        nn.init.normal_(self.embedding.weight, std=0.5)
        # One more than the longest label, which the start token precedes.
        self.positions = nn.Parameter(0.5 * sinusoids(config.max_tokens + 1, config.dim))
        self.layers = [DecoderLayer(config) for _ in range(config.decoder_depth)]
        self.blocks = nn.ModuleList(self.layers)
        self.norm = nn.LayerNorm(config.dim)
        self.classifier = nn.Linear(config.dim, classes)

    def forward(self, tokens: Tensor, patches: Tensor, attention_mask: Tensor) -> Tensor:
        """Logits of what follows each of (batch, length) tokens."""
        x = self.embedding(tokens) + self.positions[: tokens.shape[1]]
        for layer in self.layers:
            x = layer(x, patches, attention_mask)
        return self.classifier(self.norm(x))

    def step(
        self, tokens: Tensor, position: Tensor, caches: list[LayerCache], attention_mask: Tensor
    ) -> Tensor:
        """Logits of what follows the newest token of each of (images, hypotheses).

        `position` is (1,), and on the device so that a recorded step follows it.
        """
        x = self.embedding(tokens) + self.positions[position]
        for layer, cache in zip(self.layers, caches, strict=True):
            x = layer.step(x, position, cache, attention_mask)
        return self.classifier(self.norm(x))
