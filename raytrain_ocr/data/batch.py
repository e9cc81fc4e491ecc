"""Rows of a dataset as tensors."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from raytrain_ocr.config import ImageConfig
from raytrain_ocr.data.canvas import Size, buckets_of, place
from raytrain_ocr.data.dataset import Dataset, Rows
from raytrain_ocr.data.images import Pixels, decode

_BYTES_PER_ENTRY = 400  # Of the Python objects around a cached image.


class Images(NamedTuple):
    pixels: Tensor  # (batch, height, width, channels), 0 to 255
    extents: Tensor  # (batch, 2): the height and width that are not padding

    def to(self, device: torch.device) -> "Images":
        return Images(*(to_device(tensor, device) for tensor in self))

    def mask(self) -> Tensor:
        """(batch, height, width, 1): true where the image is."""
        _, height, width, _ = self.pixels.shape
        rows = torch.arange(height, device=self.pixels.device) < self.extents[:, :1]
        columns = torch.arange(width, device=self.pixels.device) < self.extents[:, 1:]
        return (rows[:, :, None] & columns[:, None, :])[..., None]


class Labels(NamedTuple):
    ids: Tensor  # (batch, longest), padded with BLANK
    lengths: Tensor  # (batch,)
    weights: Tensor  # (batch,): 1, or 0 for a sample that must not count

    @classmethod
    def of(cls, encoded: Sequence[list[int]], weights: Sequence[bool]) -> "Labels":
        lengths = [len(ids) for ids in encoded]
        padded = np.zeros((len(encoded), max(*lengths, 1)), np.int64)
        for row, ids in zip(padded, encoded, strict=True):
            row[: len(ids)] = ids
        return cls(torch.from_numpy(padded), torch.tensor(lengths), torch.tensor(weights).float())

    def to(self, device: torch.device) -> "Labels":
        return Labels(*(to_device(tensor, device) for tensor in self))


def to_device(tensor: Tensor, device: torch.device) -> Tensor:
    if device.type != "cuda":
        return tensor.to(device)
    with torch.cuda.device(device):  # Or a loader thread would open a context on the first card.
        # Only a copy from pinned memory lets the host run ahead of the device.
        return tensor.pin_memory().to(device, non_blocking=True)


def stack(placed: Sequence[tuple[Pixels, Size]]) -> Images:
    pixels, extents = zip(*placed, strict=True)
    return Images(torch.from_numpy(np.stack(pixels)), torch.tensor(extents))


class ImageStore:
    """A dataset's images on their canvases. Each is decoded once, as far as memory allows."""

    def __init__(self, dataset: Dataset, image: ImageConfig, cache_bytes: int = 2**31) -> None:
        self.dataset, self.image = dataset, image
        self.buckets = buckets_of(dataset.column("height"), dataset.column("width"), image)
        self._cache: dict[int, tuple[Pixels, Size]] = {}
        self._room = cache_bytes

    def gather(self, rows: Rows) -> Images:
        """The rows must share a bucket."""
        return stack([self._cache.get(row) or self._load(row) for row in rows.tolist()])

    def _load(self, row: int) -> tuple[Pixels, Size]:
        pixels = decode(self.dataset.value("image", row), self.image.channels)
        placed = place(pixels, self.image.sizes[self.buckets[row]], self.image)
        if self._room > 0:
            self._room -= placed[0].nbytes + _BYTES_PER_ENTRY
            self._cache[row] = placed
        return placed
