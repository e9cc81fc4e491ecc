"""SVTRv2's semantic guidance module (https://arxiv.org/abs/2411.15858).

It is an extra loss that trains the encoder. It does not run during prediction.
"""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from raytrain_ocr.data.loading.batch import Labels
from raytrain_ocr.networks.layers import attend, split_heads
from raytrain_ocr.text.vocab import BLANK

CONTEXT = 5  # The number of tokens on each side.


class Guidance(nn.Module):
    """Predicts each token from the image's features, given the tokens on one side of it."""

    def __init__(self, dim: int, classes: int) -> None:
        super().__init__()
        self.embedding = nn.Embedding(classes, dim)
        nn.init.normal_(self.embedding.weight, std=0.02)
        self.positions = nn.Parameter(0.02 * torch.randn(2, CONTEXT, dim))  # Left and right.
        self.norm, self.salience = nn.LayerNorm(dim), nn.Linear(dim, 1, bias=False)
        self.query, self.key_value = nn.Linear(dim, dim), nn.Linear(dim, 2 * dim)
        self.classifier = nn.Linear(dim, classes)

    def forward(self, grid: Tensor, labels: Labels) -> Tensor:
        """Returns each sample's loss, (batch,), for a grid of (batch, height, width, dim).

        The cross-entropy is summed over the tokens, and averaged over the two sides.
        """
        around = F.pad(labels.ids, (CONTEXT, CONTEXT), value=BLANK).unfold(1, 2 * CONTEXT + 1, 1)
        sides = torch.stack([around[..., :CONTEXT], around[..., -CONTEXT:]], 2)
        context = self.norm(self.embedding(sides) + self.positions)  # (batch, tokens, 2, 5, dim)
        summary = (self.salience(context).softmax(3) * context).sum(3).flatten(1, 2)
        # The values come only from the image. The context is just the query.
        keys, values = split_heads(self.key_value(grid.flatten(1, 2)), 2, 1)
        logits = self.classifier(attend(self.query(summary)[:, None], keys, values)).float()
        targets = labels.ids[:, :, None].expand(-1, -1, 2).flatten(1)
        losses = F.cross_entropy(logits.transpose(1, 2), targets, reduction="none")
        return (losses * (targets != BLANK)).sum(1) / 2
