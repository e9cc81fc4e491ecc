"""Draws short texts of any script for people to read. Matplotlib orders and joins the letters."""

import logging
import unicodedata
from collections.abc import Sequence

import numpy as np
from matplotlib.backends.backend_agg import RendererAgg
from matplotlib.font_manager import FontProperties, fontManager
from PIL import Image

from raytrain_ocr.data.synth import fonts
from raytrain_ocr.text.unicode import line_direction, main_direction

log = logging.getLogger(__name__)

SIZE, HEIGHT, BASELINE = 15, 24, 17  # In pixels.
_FIRST_FONT = fonts.BUNDLED / "DejaVuSans.ttf"
_MARKS = {"ltr": "\u200e", "rtl": "\u200f"}  # An invisible first letter sets a line's direction.


def draw_captions(texts: Sequence[str]) -> list[Image.Image]:
    """Returns the ink of each line of text, as a grey image that is HEIGHT pixels high."""
    characters = set("".join(texts))
    controls = {character for character in characters if unicodedata.category(character) == "Cc"}
    families, missing = _fonts_for(characters - controls)
    # An escape still says which character it is, which an empty box would not.
    escapes = {ord(character): ascii(character)[1:-1] for character in missing | controls}
    if letters := sorted(filter(str.isalpha, missing)):
        log.warning(
            f"No font on this machine has {''.join(letters[:10])}, so the captions show such "
            "letters as numbers. Install a font for their script, such as one of the Noto fonts."
        )
    font, usual = FontProperties(family=families, size=SIZE), main_direction(texts)
    shown = (text.translate(escapes) for text in texts)
    return [_draw(_MARKS[line_direction(text, usual)] + text, font) for text in shown]


def _fonts_for(characters: set[str]) -> tuple[list[str], set[str]]:
    """Returns the font families that draw these characters, and the characters that none has."""
    (first,) = fonts.find([str(_FIRST_FONT)])
    families, missing = [first.family], characters - first.characters
    others = fonts.files_in("system") if missing else []
    for file in sorted(others, key=lambda file: "Regular" not in file.name):
        if missing and (font := fonts.load(file)) and missing & font.characters:
            fontManager.addfont(file)  # Matplotlib's own list lacks a font that is newer than it.
            families.append(font.family)
            missing -= font.characters
    return families, missing


def _draw(text: str, font: FontProperties) -> Image.Image:
    width, _, _ = RendererAgg(1, 1, 72).get_text_width_height_descent(text, font, ismath=False)
    renderer = RendererAgg(int(width) + SIZE // 2, HEIGHT, 72)  # At 72 dpi, a point is a pixel.
    renderer.draw_text(renderer.new_gc(), 1, BASELINE, text, font, 0)
    return Image.fromarray(np.array(renderer.buffer_rgba())[..., 3])
