"""Holds images and encoded labels in arrays, so that a batch needs no Python loop per sample."""

from array import array
from dataclasses import dataclass, field

import numpy as np
import torch
from numpy.typing import NDArray

from raytrain_ocr.config import ImageConfig
from raytrain_ocr.data.images import Pixels
from raytrain_ocr.data.loading.batch import Images
from raytrain_ocr.data.loading.canvas import assign_buckets
from raytrain_ocr.data.loading.placing import Decoder, decode_in_process
from raytrain_ocr.data.storage.dataset import Dataset, Rows
from raytrain_ocr.text.vocab import BLANK


class ImageStore:
    """The images of a dataset, resized onto their canvases.

    The first images, up to `cache_bytes` in total, are decoded once and cached. The others are
    decoded at every use.
    """

    def __init__(self, dataset: Dataset, image: ImageConfig, cache_bytes: float = 0) -> None:
        self.dataset, self.image = dataset, image
        self.buckets = assign_buckets(dataset.column("height"), dataset.column("width"), image)
        canvas_bytes = np.prod(image.sizes, axis=1) * image.channels
        cached = np.cumsum(canvas_bytes[self.buckets]) <= cache_bytes
        # Each row's index in its bucket's cache, or -1 if the row is not cached.
        self._slots = np.full(len(dataset), -1, np.int32)
        self._extents = np.zeros((len(dataset), 2), np.int16)  # 0 until the row is cached.
        self._canvases = []  # For each bucket: (cached rows + 1, height, width, channels).
        for bucket, size in enumerate(image.sizes):
            members = np.flatnonzero(cached & (self.buckets == bucket))
            self._slots[members] = np.arange(len(members))
            # The operating system allocates each memory page only when it is first written.
            self._canvases.append(np.empty((len(members) + 1, *size, image.channels), np.uint8))

    def gather(self, rows: Rows, decoder: Decoder = decode_in_process) -> Images:
        """Returns the images of `rows`, which must share a bucket, as uint8 tensors on the CPU."""
        bucket, slots = self.buckets[rows[0]], self._slots[rows]
        # Another thread may be filling the cache. It writes the pixels before the extents, so the
        # extents must be read before the pixels.
        extents = self._extents[rows].astype(np.int64)
        missing = extents[:, 0] == 0
        if missing.all():
            pixels, extents = self._decode(rows, decoder)
        else:
            pixels = self._canvases[bucket].take(slots, axis=0)
            if missing.any():
                pixels[missing], extents[missing] = self._decode(rows[missing], decoder)
        return Images(torch.from_numpy(pixels), torch.from_numpy(extents))

    def _decode(self, rows: Rows, decoder: Decoder) -> tuple[Pixels, NDArray[np.int64]]:
        """Decodes the rows, and caches those that have a slot."""
        bucket, slots = self.buckets[rows[0]], self._slots[rows]
        files = [self.dataset.value("image", row) for row in rows.tolist()]
        pixels, extents = decoder(files, self.image.sizes[bucket], self.image)
        if (cached := slots >= 0).any():
            # Rows without a slot have the index -1, which is the spare canvas at the end.
            self._canvases[bucket][slots] = pixels
            self._extents[rows[cached]] = extents[cached]
        return pixels, extents


@dataclass
class LabelStore:
    """The class ids of all rows in one flat array, whose first element is the padding."""

    _ids: "array[int]" = field(default_factory=lambda: array("i", [BLANK]))
    _starts: "array[int]" = field(default_factory=lambda: array("q", [1]))

    def append(self, ids: list[int]) -> None:
        self._ids.extend(ids)
        self._starts.append(len(self._ids))

    def lengths(self, rows: Rows) -> NDArray[np.int64]:
        """Returns the number of tokens in each label, as (len(rows),)."""
        starts = np.asarray(self._starts)
        return starts[rows + 1] - starts[rows]

    def counts(self) -> dict[int, int]:
        """Returns how often each class id occurs in the labels."""
        counts = np.bincount(np.asarray(self._ids)[1:])
        return {index: int(counts[index]) for index in np.flatnonzero(counts).tolist()}

    def gather(self, rows: Rows, width: int) -> NDArray[np.int64]:
        """Returns the class ids as (len(rows), width), padded with BLANK."""
        positions = np.arange(width)
        is_token = positions < self.lengths(rows)[:, None]
        indices = (np.asarray(self._starts)[rows, None] + positions) * is_token
        return np.asarray(self._ids)[indices].astype(np.int64)
