"""The tensors that a model takes: padded images and padded labels."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor


class Images(NamedTuple):
    pixels: Tensor  # (batch, height, width, channels), with values from 0 to 255
    extents: Tensor  # (batch, 2): the height and width that are not padding

    def to(self, device: torch.device) -> "Images":
        return Images(*(tensor.to(device) for tensor in self))

    def mask(self, dtype: torch.dtype = torch.bool) -> Tensor:
        """Returns (batch, height, width, 1), with 1 on the image and 0 on the padding."""
        _, height, width, _ = self.pixels.shape
        rows = torch.arange(height, device=self.pixels.device) < self.extents[:, :1]
        columns = torch.arange(width, device=self.pixels.device) < self.extents[:, 1:]
        return (rows.to(dtype)[:, :, None] * columns.to(dtype)[:, None, :])[..., None]


class Labels(NamedTuple):
    ids: Tensor  # (batch, length): class ids, padded with BLANK
    lengths: Tensor  # (batch,)
    weights: Tensor  # (batch,): 1, or 0 for a sample that does not count in the loss

    @classmethod
    def of(cls, encoded: Sequence[list[int]], weights: Sequence[bool]) -> "Labels":
        """Pads lists of class ids to the length of the longest, and to at least 1."""
        lengths = [len(ids) for ids in encoded]
        padded = np.zeros((len(encoded), max(*lengths, 1)), np.int64)
        for row, ids in zip(padded, encoded, strict=True):
            row[: len(ids)] = ids
        return cls(torch.from_numpy(padded), torch.tensor(lengths), torch.tensor(weights).float())

    def to(self, device: torch.device) -> "Labels":
        return Labels(*(tensor.to(device) for tensor in self))
