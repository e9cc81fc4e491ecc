"""Images of the kinds of text that a pretrained model knows and the user's labels lack.

They have no labels, because the pretrained model itself says what it sees in them. So they need
not even be real characters, and need no font beyond the bundled ones.
"""

import random
import string
import unicodedata
from collections.abc import Mapping, Sequence

import cv2
import numpy as np

from raytrain_ocr.data.images import Pixels
from raytrain_ocr.data.synth import fonts, worn
from raytrain_ocr.data.synth.strokes import draw_characters
from raytrain_ocr.data.synth.texts import english_line
from raytrain_ocr.data.synth.typesetting import Ink, needs_shaping, typeset
from raytrain_ocr.text.vocab import FEW_SPACES

ASPECT = 4  # The width of a line, divided by its height.
ONE_CASE = 0.99  # If this share of the letters has one case, the labels ignore the print's case.


class RehearsalLines:
    """Line n depends only on n and on these arguments, so all workers draw the same.

    Args:
        tokens: The model's dictionary.
        counts: How often each token occurs in the training labels.
        height: The height of the model's input.
    """

    def __init__(self, tokens: Sequence[str], counts: Mapping[str, int], height: int) -> None:
        self.size, self._fonts = (height, ASPECT * height), fonts.find(["bundled"])
        upper, lower = (
            sum(n for t, n in counts.items() if f(t)) for f in (str.isupper, str.islower)
        )
        # Labels in capitals teach the model to read `a` as `A`. Rehearsing `a` would undo that.
        one_case = max(upper, lower) > ONE_CASE * (upper + lower)
        unseen = [
            token
            for token in tokens
            if token not in counts and not (one_case and token.lower() != token.upper())
        ]
        drawable = frozenset[str]().union(*(font.characters for font in self._fonts))
        self._symbols = [t for t in unseen if t in drawable and t.strip() and not needs_shaping(t)]
        others = sum(t not in drawable and unicodedata.category(t[0]) == "Lo" for t in unseen)
        knows_english = not one_case and set(tokens).issuperset(string.ascii_letters)
        self._case = (str.upper if upper > lower else str.lower) if one_case else str
        # Single words teach the model that no gap is a space.
        lacks_spaces = " " in tokens and counts.get(" ", 0) < FEW_SPACES * sum(counts.values())
        self._shares = {
            self._made_up: 0.55 if others else 0.05,
            self._english: 0.3 * knows_english,
            self._random_symbols: 0.15 * bool(self._symbols),
            self._short_words: 0.5 * lacks_spaces,
        }

    def gather(self, numbers: Sequence[int]) -> Pixels:
        """Returns RGB pixels, (len(numbers), height, ASPECT * height, 3)."""
        return np.stack([self._draw(number) for number in numbers])

    def _draw(self, number: int) -> Pixels:
        rng = random.Random(number)
        (kind,) = rng.choices(list(self._shares), list(self._shares.values()))
        ink = kind(rng)
        if rng.random() < 0.35:
            pixels = _clean(ink, rng)
        else:
            pixels = np.asarray(worn.draw(ink, rng, scene=rng.random() < 0.4))
        height, width = self.size
        scaled_width = max(round(height * pixels.shape[1] / pixels.shape[0]), 1)
        pixels = np.atleast_3d(cv2.resize(pixels, (scaled_width, height)))
        # A short line is followed by mid-grey, which is what padding looks like to the model.
        line = np.full((height, width, 3), 128, np.uint8)
        line[:, :scaled_width] = pixels[:, :width]
        return line

    def _made_up(self, rng: random.Random) -> Ink:
        return draw_characters(ASPECT + 2, rng)

    def _english(self, rng: random.Random) -> Ink:
        text = f"{english_line(rng)} {english_line(rng)}"
        return typeset(text, fonts.choose(self._fonts, rng), "ltr", rng)

    def _short_words(self, rng: random.Random) -> Ink:
        """The words are cut short, so that a line has room for several spaces."""
        words = " ".join(english_line(rng) for _ in range(ASPECT)).split()
        text = " ".join(word[-rng.randint(1, 5) :] for word in words[: ASPECT + 1])
        return typeset(self._case(text), fonts.choose(self._fonts, rng), "ltr", rng)

    def _random_symbols(self, rng: random.Random) -> Ink:
        font = fonts.choose(self._fonts, rng)
        symbols = rng.choices(self._symbols, k=4 * ASPECT)
        text = "".join(symbol for symbol in symbols if fonts.fonts_for_text(symbol, [font]))
        return typeset(text[: 2 * ASPECT + 1], font, "ltr", rng) if text else self._made_up(rng)


def _clean(ink: Ink, rng: random.Random) -> Pixels:
    """Returns the ink as plain print, tightly cropped."""
    left, top, width, height = cv2.boundingRect((ink > 0.2).astype(np.uint8))
    margin = rng.randint(1, 5)
    crop = ink[
        max(top - margin, 0) : top + height + margin, max(left - margin, 0) : left + width + margin
    ]
    return (rng.uniform(200, 255) * (1 - crop * rng.uniform(0.7, 1))).astype(np.uint8)
