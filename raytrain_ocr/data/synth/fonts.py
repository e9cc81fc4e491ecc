"""Finds fonts, and checks which characters each of them can draw."""

import random
import re
import unicodedata
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache, lru_cache
from pathlib import Path

import matplotlib
from matplotlib.ft2font import FT2Font
from PIL import ImageFont

from raytrain_ocr.errors import InputError

BUNDLED = Path(matplotlib.get_data_path()) / "fonts" / "ttf"
_TEXT_FONTS = re.compile(r"(DejaVu(Sans|SansMono|Serif)(-\w+)?|STIXGeneral\w*)\.ttf")
_SUFFIXES = (".ttf", ".otf", ".ttc")
# The names that a text font may give its glyph for `a`. Many such fonts only number their glyphs.
# A symbol font has a name such as `alpha` or `a60` there.
_NAMES_OF_A = re.compile(r"a(\..*)?|(uni|cid|gid|glyph|g|Identity)[.-]?[0-9a-fA-F]+|\.notdef|")


@dataclass(frozen=True, eq=False)
class Font:
    file: Path
    family: str
    slanted: bool
    characters: frozenset[str]

    def at(self, size: int, shaped: bool = False) -> ImageFont.FreeTypeFont:
        """Returns the font at `size` pixels. `shaped` turns on complex text layout."""
        return _load_at_size(self.file, size, shaped)


def find(places: Sequence[str]) -> list[Font]:
    """Returns the text fonts in `places`. Each is `bundled`, `system`, a font file or a folder."""
    fonts: dict[str, Font] = {}
    for place in places:
        found = [font for file in files_in(place) if (font := load(file))]
        if not found and (place != "system" or len(places) == 1):
            raise InputError(
                f"data.synthetic_fonts: {place} holds no text font ({', '.join(_SUFFIXES)})."
            )
        fonts |= {font.file.name: font for font in found}
    return list(fonts.values())


def files_in(place: str) -> list[Path]:
    if place == "bundled":
        return sorted(file for file in BUNDLED.iterdir() if _TEXT_FONTS.fullmatch(file.name))
    if place == "system":
        from matplotlib.font_manager import findSystemFonts

        return sorted(map(Path, findSystemFonts()))
    path = Path(place).expanduser()
    return sorted(file for file in [path, *path.rglob("*")] if file.suffix.lower() in _SUFFIXES)


@cache
def load(file: Path) -> Font | None:
    """Loads a font. Returns None for a damaged font, a bitmap font or a symbol font."""
    try:
        face = FT2Font(str(file))
        codes = face.get_charmap()
        name_of_a = face.get_glyph_name(face.get_char_index(ord("a")))
        if not face.scalable or not _NAMES_OF_A.fullmatch(name_of_a):
            return None
    except (OSError, RuntimeError):
        return None
    slanted = bool(re.search("Italic|Oblique", face.style_name))
    return Font(file, face.family_name, slanted, frozenset(map(chr, codes)))


def fonts_for_text(text: str, fonts: Sequence[Font]) -> list[Font]:
    """Returns the fonts that can draw every character of `text`."""
    wanted = set(text)
    return [f for f in fonts if wanted <= f.characters and all(_has_ink(f, c) for c in wanted)]


def choose(fonts: Sequence[Font], rng: random.Random) -> Font:
    """Picks a font. Families are equally likely, and italics are rare, as they are in print."""
    members = Counter(font.family for font in fonts)
    return rng.choices(fonts, [(0.1 if f.slanted else 1) / members[f.family] for f in fonts])[0]


@lru_cache(maxsize=2**18)
def _has_ink(font: Font, character: str) -> bool:
    """Returns False for an empty glyph, which subsets of larger fonts often still list."""
    invisible = unicodedata.category(character) in ("Zs", "Cf")
    return invisible or font.at(24).getmask(character).getbbox() is not None


@lru_cache(maxsize=512)
def _load_at_size(file: Path, size: int, shaped: bool) -> ImageFont.FreeTypeFont:
    # The basic layout forms no ligatures, and is the same on every machine.
    layout = ImageFont.Layout.RAQM if shaped else ImageFont.Layout.BASIC
    return ImageFont.truetype(file, size, layout_engine=layout)
