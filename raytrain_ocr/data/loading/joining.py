"""Joins single words in pairs, so that a pretrained model does not unlearn its spaces."""

import re
import unicodedata
from dataclasses import dataclass
from typing import NamedTuple

import cv2
import numpy as np
from numpy.typing import NDArray

from raytrain_ocr.data.images import Pixels, should_rotate
from raytrain_ocr.data.loading.canvas import LengthCheck, Size, place
from raytrain_ocr.data.loading.store import ImageStore, LabelStore
from raytrain_ocr.data.storage.dataset import Rows
from raytrain_ocr.text.vocab import FEW_SPACES, Vocabulary

WORD_LENGTHS = (3, 12)  # The least and the most characters of an average label that is a word.
_WITHOUT_SPACES = re.compile("CJK|HIRAGANA|KATAKANA|THAI|LAO|KHMER|MYANMAR|TIBETAN")
JOINED_SHARE = 0.5
# As a fraction of the longer word's width. The pair is squeezed onto the longer word's canvas.
MAX_ADDED_WIDTH = 0.8
# In line heights. Narrow spaces are the first to be lost, and a word's crop has margins of its own.
WIDEST_SPACE = 0.25


def are_single_words(labels: LabelStore, rows: Rows, vocab: Vocabulary) -> bool:
    """Returns whether the labels are words of a script that puts spaces between its words."""
    counts = {vocab.tokens[index - 1]: count for index, count in labels.counts().items()}
    total = sum(counts.values())
    unspaced = sum(
        n for token, n in counts.items() if _WITHOUT_SPACES.match(unicodedata.name(token[0], ""))
    )
    is_short = WORD_LENGTHS[0] <= total / len(rows) <= WORD_LENGTHS[1]
    return is_short and counts.get(" ", 0) < FEW_SPACES * total and unspaced < total / 4


def word_joiner(
    images: ImageStore, labels: LabelStore, rows: Rows, vocab: Vocabulary, too_long: LengthCheck
) -> "Joiner | None":
    """Returns None unless the labels of `rows` are single words, and the model knows the space."""
    if " " not in vocab.ids or not are_single_words(labels, rows, vocab):
        return None
    return Joiner(images, labels, rows, vocab.ids[" "], too_long)


class JoinedLine(NamedTuple):
    pixels: Pixels  # (canvas height, canvas width, channels)
    extent: Size  # The height and width that are not padding.
    ids: list[int]  # The class ids of the joined label.


@dataclass
class Joiner:
    """Replaces some samples of a batch with the concatenation of two words."""

    images: ImageStore
    labels: LabelStore
    rows: Rows  # The rows that may be added to a sample.
    space: int  # Its class id.
    too_long: LengthCheck

    def __post_init__(self) -> None:
        dataset = self.images.dataset
        heights, widths = dataset.column("height"), dataset.column("width")
        self._aspects = widths / np.maximum(heights, 1)
        rotated = should_rotate(heights, widths, self.images.image.rotation_ratio)
        self._aspects[rotated] = 1 / self._aspects[rotated]
        self.rows = self.rows[np.argsort(self._aspects[self.rows], kind="stable")]
        self._sorted_aspects = self._aspects[self.rows]

    def join_some(self, rows: Rows, rng: np.random.Generator) -> dict[int, JoinedLine]:
        """Returns the joined lines of a batch, keyed by the position in `rows` that each takes."""
        draws = rng.random((len(rows), 3))
        chosen = np.flatnonzero(draws[:, 0] < JOINED_SHARE).tolist()
        return {i: line for i in chosen if (line := self._join(rows[i], *draws[i, 1:]))}

    def _join(self, row: int, partner_draw: float, order_draw: float) -> JoinedLine | None:
        """Returns None if no line is short enough to add, or if the label would be too long."""
        widest = self._aspects[row] * MAX_ADDED_WIDTH
        candidates = np.searchsorted(self._sorted_aspects, widest)
        if not candidates:
            return None
        other = self.rows[int(partner_draw * candidates)]
        canvas = self.images.image.sizes[self.images.buckets[row]]
        own, added = self._line_pixels(row, canvas[0]), self._line_pixels(other, canvas[0])
        # Match the brightness and contrast, or the seam would show the model where the space is.
        added = (added - added.mean()) * (own.std() / (added.std() + 1)) + own.mean()
        is_swapped, gap_draw = divmod(2 * order_draw, 1)
        gap = (canvas[0], round(gap_draw * WIDEST_SPACE * canvas[0]), own.shape[2])
        pieces = [own, np.full(gap, np.median(own, axis=(0, 1))), added]
        texts = [self._ids(row), [self.space], self._ids(other)]
        order = -1 if is_swapped else 1
        ids = [index for text in texts[::order] for index in text]
        if self.too_long(ids, canvas):
            return None
        pixels = np.hstack(pieces[::order]).clip(0, 255).astype(np.uint8)
        return JoinedLine(*place(pixels, canvas, self.images.image), ids)

    def _line_pixels(self, row: int, height: int) -> NDArray[np.float32]:
        """Returns the image at its original aspect ratio, as (height, width, channels)."""
        images = self.images.gather(np.array([row]))
        rows, columns = images.extents[0].tolist()
        size = (max(round(height * self._aspects[row]), 1), height)
        resized = cv2.resize(images.pixels[0, :rows, :columns].numpy(), size)
        return np.atleast_3d(resized).astype(np.float32)

    def _ids(self, row: int) -> list[int]:
        rows = np.array([row])
        return list(self.labels.gather(rows, self.labels.lengths(rows)[0])[0])
