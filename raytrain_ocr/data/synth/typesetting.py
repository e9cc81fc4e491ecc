"""Draws a line of text as ink coverage from 0 to 1, with random spacing."""

import random
import unicodedata
from functools import lru_cache

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageDraw, features

from raytrain_ocr.data.synth.fonts import Font
from raytrain_ocr.errors import InputError
from raytrain_ocr.text.unicode import Direction

Ink = NDArray[np.float32]  # (height, width), from 0 for paper to 1 for full ink

EM = 32  # The font's size in pixels, and the margin on either side.
HEIGHT, BASELINE = 2 * EM, 42


def typeset(text: str, font: Font, direction: Direction, rng: random.Random) -> Ink:
    """Returns the text as ink of shape (HEIGHT, width), with its baseline at row BASELINE."""
    if is_shaped(text, direction):
        return _draw_text(text, font, direction)[0]
    glyphs = [_glyph(character, font) for character in text]
    # Some lines are monospaced like a receipt, with each character centred in a fixed-width cell.
    cell = EM * rng.uniform(0.55, 0.7) if rng.random() < 0.3 else 0
    tracking = EM * rng.choice([0, 0, rng.uniform(-0.03, 0.1)])
    space = rng.choice([1, 1, rng.uniform(1, 2.2)])
    advances = [
        (max(advance, cell) + tracking) * (space if character == " " else 1)
        for character, (_, advance) in zip(text, glyphs, strict=True)
    ]
    line, x = np.zeros((HEIGHT, int(sum(advances)) + 4 * EM), np.float32), float(EM)
    for (ink, glyph_width), advance in zip(glyphs, advances, strict=True):
        left = max(round(x + (advance - glyph_width) / 2), 0)
        region = line[:, left : left + ink.shape[1]]
        np.maximum(region, ink[:, : region.shape[1]], out=region)
        x += advance
    return line


def is_shaped(text: str, direction: Direction) -> bool:
    """Returns whether the text needs shaping. Raises InputError if Pillow cannot provide it."""
    shaped = direction == "rtl" or needs_shaping(text)
    if shaped and not features.check("raqm"):
        raise InputError(
            f"Text such as {text[:20]!r} must be shaped, and Pillow finds no FriBiDi to do "
            "that with. Install it (on Debian, libfribidi0)."
        )
    return shaped


def needs_shaping(text: str) -> bool:
    """Returns True for marks, joined letters and right-to-left scripts.

    They cannot be drawn one glyph after another.
    """
    return not text.isascii() and any(
        unicodedata.category(c)[0] == "M" or unicodedata.bidirectional(c) in ("R", "AL")
        for c in text
    )


@lru_cache(maxsize=2**13)
def _glyph(character: str, font: Font) -> tuple[Ink, float]:
    return _draw_text(character, font, None)


def _draw_text(text: str, font: Font, direction: Direction | None) -> tuple[Ink, float]:
    """Returns the text's ink and its advance width. The text is shaped if `direction` is given."""
    face = font.at(EM, shaped=direction is not None)
    advance = face.getlength(text, direction=direction)
    image = Image.new("L", (int(advance) + EM, HEIGHT))
    ImageDraw.Draw(image).text(
        (EM // 2, BASELINE), text, 255, face, anchor="ls", direction=direction
    )
    return np.asarray(image, np.float32) / np.float32(255), advance
