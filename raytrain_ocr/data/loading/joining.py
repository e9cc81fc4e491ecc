"""Appends a short line to a longer one: new word pairs, and new widths for the same letters."""

from dataclasses import dataclass

import cv2
import numpy as np
from numpy.typing import NDArray

from raytrain_ocr.data.images import Pixels, should_rotate
from raytrain_ocr.data.loading.canvas import LengthCheck, Size, place
from raytrain_ocr.data.loading.store import ImageStore, LabelStore
from raytrain_ocr.data.storage.dataset import Rows

# The pair shares the longer line's canvas, and so is squeezed by up to this share.
LONGEST_ADDITION = 0.5
SPACE_WIDTH = 0.3  # In heights.


@dataclass
class Joiner:
    share: float
    images: ImageStore
    labels: LabelStore
    rows: Rows  # Those that may be added.
    space: list[int]  # The space's id, if the vocabulary has one.
    too_long: LengthCheck

    def __post_init__(self) -> None:
        dataset = self.images.dataset
        heights, widths = dataset.column("height"), dataset.column("width")
        self._aspects = widths / np.maximum(heights, 1)
        rotated = should_rotate(heights, widths, self.images.image.rotation_ratio)
        self._aspects[rotated] = 1 / self._aspects[rotated]
        self.rows = self.rows[np.argsort(self._aspects[self.rows], kind="stable")]
        self._ascending = self._aspects[self.rows]

    def join(self, row: int, draws: NDArray[np.float64]) -> tuple[Pixels, Size, list[int]] | None:
        """A canvas, its extent and its label; None if no line is short enough to add."""
        candidates = np.searchsorted(self._ascending, self._aspects[row] * LONGEST_ADDITION)
        if not candidates:
            return None
        other = self.rows[int(draws[0] * candidates)]
        canvas = self.images.image.sizes[self.images.buckets[row]]
        own, added = self._line(row, canvas[0]), self._line(other, canvas[0])
        # The same paper and ink, or the seam would give away where the space is.
        added = (added - added.mean()) * (own.std() / (added.std() + 1)) + own.mean()
        gap = (canvas[0], round(SPACE_WIDTH * canvas[0]) * len(self.space), own.shape[2])
        pieces = [own, np.full(gap, np.median(own, axis=(0, 1))), added]
        texts = [self._ids(row), self.space, self._ids(other)]
        order = 1 if draws[1] < 0.5 else -1
        ids = [index for text in texts[::order] for index in text]
        if self.too_long(ids, canvas):
            return None
        pixels = np.hstack(pieces[::order]).clip(0, 255).astype(np.uint8)
        return *place(pixels, canvas, self.images.image), ids

    def _line(self, row: int, height: int) -> NDArray[np.float32]:
        images = self.images.gather(np.array([row]))
        rows, columns = images.extents[0].tolist()
        size = (max(round(height * self._aspects[row]), 1), height)
        resized = cv2.resize(images.pixels[0, :rows, :columns].numpy(), size)
        return np.atleast_3d(resized).astype(np.float32)

    def _ids(self, row: int) -> list[int]:
        rows = np.array([row])
        return list(self.labels.gather(rows, self.labels.lengths(rows)[0])[0])
