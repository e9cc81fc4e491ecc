"""A dataset in the form that a model takes, kept so that a batch costs no Python per sample."""

from array import array
from dataclasses import dataclass, field

import numpy as np
import torch
from numpy.typing import NDArray

from raytrain_ocr.config import ImageConfig
from raytrain_ocr.data.images import Pixels
from raytrain_ocr.data.loading.batch import Images
from raytrain_ocr.data.loading.canvas import assign_buckets
from raytrain_ocr.data.loading.decoding import Decoder, decode_here
from raytrain_ocr.data.storage.dataset import Dataset, Rows
from raytrain_ocr.vocab import BLANK


class ImageStore:
    """Images on their canvases. Those that fit in `cache_bytes` are decoded once."""

    def __init__(self, dataset: Dataset, image: ImageConfig, cache_bytes: float = 0) -> None:
        self.dataset, self.image = dataset, image
        self.buckets = assign_buckets(dataset.column("height"), dataset.column("width"), image)
        canvas_bytes = np.prod(image.sizes, axis=1) * image.channels
        kept = np.cumsum(canvas_bytes[self.buckets]) <= cache_bytes
        self._slots = np.full(len(dataset), -1, np.int32)
        self._extents = np.zeros((len(dataset), 2), np.int16)  # 0 until it is in its slot.
        self._canvases = []
        for bucket, size in enumerate(image.sizes):
            members = np.flatnonzero(kept & (self.buckets == bucket))
            self._slots[members] = np.arange(len(members))
            # The system hands over each page only when it is first written.
            self._canvases.append(np.empty((len(members) + 1, *size, image.channels), np.uint8))

    def gather(self, rows: Rows, decoder: Decoder = decode_here) -> Images:
        """The rows must share a bucket."""
        bucket, slots = self.buckets[rows[0]], self._slots[rows]
        extents = self._extents[rows].astype(np.int64)  # First: another thread may be filling in.
        new = extents[:, 0] == 0
        if new.all():
            pixels, extents = self._decode(rows, decoder)
        else:
            pixels = self._canvases[bucket].take(slots, axis=0)
            if new.any():
                pixels[new], extents[new] = self._decode(rows[new], decoder)
        return Images(torch.from_numpy(pixels), torch.from_numpy(extents))

    def _decode(self, rows: Rows, decoder: Decoder) -> tuple[Pixels, NDArray[np.int64]]:
        bucket, slots = self.buckets[rows[0]], self._slots[rows]
        files = [self.dataset.value("image", row) for row in rows.tolist()]
        pixels, extents = decoder(files, self.image.sizes[bucket], self.image)
        if (kept := slots >= 0).any():
            self._canvases[bucket][slots] = pixels  # Those without a slot go to the spare last one.
            self._extents[rows[kept]] = extents[kept]
        return pixels, extents


@dataclass
class LabelStore:
    """Every row's class ids, end to end."""

    _ids: "array[int]" = field(default_factory=lambda: array("i", [BLANK]))
    _starts: "array[int]" = field(default_factory=lambda: array("q", [1]))

    def append(self, ids: list[int]) -> None:
        self._ids.extend(ids)
        self._starts.append(len(self._ids))

    def lengths(self, rows: Rows) -> NDArray[np.int64]:
        starts = np.asarray(self._starts)
        return starts[rows + 1] - starts[rows]

    def gather(self, rows: Rows, width: int) -> NDArray[np.int64]:
        """(rows, width), padded with BLANK."""
        places = np.arange(width)
        within = places < self.lengths(rows)[:, None]
        indices = (np.asarray(self._starts)[rows, None] + places) * within
        return np.asarray(self._ids)[indices].astype(np.int64)
