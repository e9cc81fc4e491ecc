"""Reads a line that is too long for a CTC model's widest canvas, in pieces that overlap.

Such a line is first read squeezed, as in training, where the model may have learned to read it so.
Each piece is decoded by itself, because aligning a whole text takes the square of its length.
"""

import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from itertools import pairwise

import numpy as np
from numpy.typing import ArrayLike, NDArray

from raytrain_ocr.config import ImageConfig
from raytrain_ocr.data.images import Pixels, should_rotate
from raytrain_ocr.data.loading.canvas import Size, assign_buckets, place, squeeze, upright
from raytrain_ocr.decoding.ctc import CONFIDENT, CtcDecoder
from raytrain_ocr.decoding.decoded import Decoded, Outputs, TextDecoder, Token
from raytrain_ocr.decoding.language_model import LanguageModel
from raytrain_ocr.inference.unlike_lines import MAX_SQUEEZE
from raytrain_ocr.text.vocab import Vocabulary

# These are multiples of the line's height. The longest line has about 10,000 Latin characters.
LONGEST_LINE, LONGEST_PIECE, MOST_OVERLAP = 4000, 24, 5
# A model that does not pad its lines is used to this much squeezing, and may have learned more. So
# its pieces must be that many times as likely as its squeezed reading.
USUAL_SQUEEZE, ODDS_OF_SQUEEZED = 1.5, 100


def is_long(heights: ArrayLike, widths: ArrayLike, image: ImageConfig) -> NDArray[np.bool_]:
    """Returns whether the widest canvas squeezes each image more than the model is used to."""
    return squeeze(heights, widths, image) > (1 if image.fit == "pad" else USUAL_SQUEEZE)


def is_too_long(height: int, width: int, image: ImageConfig) -> bool:
    across, along = upright(height, width, image)
    return bool(along > LONGEST_LINE * across)


@dataclass(frozen=True)
class LongLineReader:
    """`batch_size` and `infer` are those of an `Engine`."""

    image: ImageConfig
    vocab: Vocabulary
    batch_size: Callable[[Size], int]
    infer: Callable[[Pixels, NDArray[np.int64]], Outputs]
    decoder: TextDecoder

    def __call__(self, squeezed: list[Decoded], long: Mapping[int, Pixels]) -> list[Decoded]:
        """Returns the best reading of each line. `long` has the images of some, by their index."""
        lines, odds = list(squeezed), 1 if self.image.fit == "pad" else ODDS_OF_SQUEEZED
        for index, pixels in long.items():
            (height, width, _), line = pixels.shape, lines[index]
            # A line that is squeezed to a blur can be read as a sure blank.
            may_be_blurred = squeeze(height, width, self.image) > MAX_SQUEEZE
            in_doubt = may_be_blurred or line.probability < CONFIDENT
            if in_doubt and not is_too_long(height, width, self.image):
                lines[index] = _better(line, self._in_pieces(pixels), odds)
        return lines

    def _in_pieces(self, pixels: Pixels) -> Decoded:
        if should_rotate(pixels.shape[0], pixels.shape[1], self.image.rotation_ratio):
            pixels = np.rot90(pixels)
        height, width, _ = pixels.shape
        widest = max(w / h for h, w in self.image.sizes)
        length = min(int(height * max(min(widest, LONGEST_PIECE) / self.image.widen, 2)), width)
        if isinstance(self.decoder, CtcDecoder) and self.decoder.language.lexicon:
            # A piece begins and ends within a word, and a lexicon has only whole ones.
            free = replace(self, decoder=replace(self.decoder, language=LanguageModel()))
            tokens = list(self._between_spaces(pixels, free._overlapping(pixels, length), length))
        else:
            tokens = self._overlapping(pixels, length)
        text = self.vocab.decode(token.class_id for token in tokens)
        return Decoded(text, math.prod(token.probability for token in tokens), tokens=tokens)

    def _overlapping(self, pixels: Pixels, length: int) -> list[Token]:
        height, width, _ = pixels.shape
        step = length - min(length / 2, MOST_OVERLAP * height)
        starts = np.linspace(0, width - length, math.ceil((width - length) / step) + 1).astype(int)
        pieces = self._read(pixels, starts.tolist(), length)
        tokens = next(pieces)
        for (before, start), piece in zip(pairwise(starts), pieces, strict=True):
            _append(tokens, piece, overlap=(start / width, (before + length) / width))
        return tokens

    def _between_spaces(self, pixels: Pixels, tokens: list[Token], length: int) -> Iterator[Token]:
        """Reads the line again, in pieces that end at the spaces of `tokens`."""
        (height, width, _), ratio = pixels.shape, self.image.rotation_ratio
        cuts = {n: round(_at(t) * width) for n, t in enumerate(tokens[:-1]) if t.text == " "}
        cuts[len(tokens)] = width
        first, start, next_ends = 0, 0, [*cuts.values(), math.inf][1:]
        for (index, end), following in zip(cuts.items(), next_ends, strict=True):
            if following - start <= length:
                continue
            span = end - start
            if 0 < span <= MAX_SQUEEZE * length and not should_rotate(height, span, ratio):
                yield from next(self._read(pixels, [start], span))
            else:  # The piece would be blurred or turned, so its first reading stays.
                yield from tokens[first:index]
            yield from tokens[index : index + 1]
            first, start = index + 1, end

    def _read(self, pixels: Pixels, starts: list[int], length: int) -> Iterator[list[Token]]:
        """Yields the CTC tokens of each piece. Their positions are shares of the whole line."""
        height, width, _ = pixels.shape
        canvas = self.image.sizes[assign_buckets([height], [length], self.image)[0]]
        size = self.batch_size(canvas)
        for batch in (starts[n : n + size] for n in range(0, len(starts), size)):
            placed = (place(pixels[:, x : x + length], canvas, self.image) for x in batch)
            canvases, extents = zip(*placed, strict=True)
            outputs = self.infer(np.stack(canvases), np.array(extents, np.int64))
            span = length * canvas[1] / extents[0][1]  # Of the canvas, in the line's pixels.
            for x, piece in zip(batch, self.decoder(outputs, with_tokens=True), strict=True):
                tokens = (token for token in piece.tokens if token.class_id)
                yield [t._replace(position=(x + _at(t) * span) / width) for t in tokens]


def _append(tokens: list[Token], piece: list[Token], overlap: tuple[float, float]) -> None:
    """Adds the next piece's tokens, so that those in the overlap count once.

    The two readings are joined at a token that both have at one place, near the middle. Cutting at
    the middle itself would lose or double a token that they place on either side of it.
    """
    start, end = overlap
    middle, tail = (start + end) / 2, list[Token]()
    while tokens and _at(tokens[-1]) > start:
        tail.insert(0, tokens.pop())
    joints = [
        (4 * abs(_at(left) - _at(right)) + abs(_at(left) - middle), i, j)
        for i, left in enumerate(tail)
        for j, right in enumerate(piece)
        if left.class_id == right.class_id and abs(_at(left) - _at(right)) < (end - start) / 4
    ]
    if joints:
        _, i, j = min(joints)
        tokens += tail[:i] + piece[j:]
    else:
        tokens += [t for t in tail if _at(t) < middle] + [t for t in piece if _at(t) >= middle]


def _at(token: Token) -> float:
    assert token.position is not None
    return token.position


def _better(squeezed: Decoded, pieced: Decoded, odds: float) -> Decoded:
    """Squeezing loses characters, or leaves them in doubt. If it did neither, its text stays."""
    ratio = (len(pieced.text) + 1) / (len(squeezed.text) + 1)
    is_surer = pieced.probability > odds * squeezed.probability**ratio  # For each character.
    lost_many = len(pieced.text) > 1.2 * len(squeezed.text) + 3
    return pieced if lost_many or (ratio >= 1 and is_surer) else squeezed
