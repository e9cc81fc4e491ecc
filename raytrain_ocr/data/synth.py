"""Lines of text rendered in the fonts that come with matplotlib."""

import io
import random
import re
import string
from collections.abc import Iterator, Sequence
from functools import cache
from pathlib import Path
from pydoc_data.topics import topics

import matplotlib
from matplotlib.ft2font import FT2Font
from PIL import Image, ImageDraw, ImageFont

from raytrain_ocr.config import Config
from raytrain_ocr.data.dictionary import read_dictionary
from raytrain_ocr.data.sample import Sample
from raytrain_ocr.errors import InputError
from raytrain_ocr.location import Location, require_empty

_FONT_FOLDER = Path(matplotlib.get_data_path()) / "fonts" / "ttf"
_FONT_NAMES = re.compile(r"(DejaVu(Sans|SansMono|Serif)(-\w+)?|STIXGeneral\w*)\.ttf")


def render_lines(count: int, seed: int, tokens: Sequence[str] | None) -> Iterator[Sample]:
    """English words, numbers and codes or, given `tokens`, random strings of those."""
    undrawable = [token for token in tokens or () if not _fonts_with(token)]
    if undrawable:
        raise InputError(
            f"No bundled font can draw {len(undrawable)} of the entries of data.dictionary, such "
            f"as {' '.join(undrawable[:5])}. Use real data in place of `synthetic`."
        )
    visible = [token for token in tokens or () if token.strip()]
    for index in range(count):
        chance = random.Random(f"{seed}/{index}")
        fonts: list[Path] = []
        while not fonts:
            text = _dictionary_text(chance, visible, tokens) if tokens else _english(chance)
            fonts = _fonts_with(text)
        yield Sample(
            f"images/{index:07d}.jpg", text, image=_render(text, chance.choice(fonts), chance)
        )


def write_lines(folder: Location, count: int, config: Config) -> Location:
    """Returns the label list."""
    require_empty(folder)
    tokens, rows = read_dictionary(config.data), []
    for sample in render_lines(count, config.seed, tokens):
        assert isinstance(sample.image, bytes)
        (folder / sample.name).write(sample.image)
        rows.append(f"{sample.name}\t{sample.label}\n")
    (folder / "labels.txt").write("".join(rows).encode())
    return folder / "labels.txt"


def caption_font(size: int) -> tuple[ImageFont.FreeTypeFont, set[str]]:
    """A font, and the characters that it has."""
    return _font(_FONT_FOLDER / "DejaVuSans.ttf", size), _glyphs()[_FONT_FOLDER / "DejaVuSans.ttf"]


def _english(chance: random.Random) -> str:
    def word() -> str:
        kind = chance.random()
        if kind < 0.15:
            return f"{chance.randrange(10 ** chance.randint(1, 3))}.{chance.randrange(100):02d}"
        if kind < 0.3:
            alphabet = string.ascii_letters + string.digits * 3 + "-/:$%&#()"
            return "".join(chance.choices(alphabet, k=chance.randint(3, 7)))
        case = chance.choice([str.lower, str.lower, str.title, str.upper])
        return case(chance.choice(_words())) + chance.choice([""] * 12 + list(",.!?"))

    return " ".join(word() for _ in range(chance.choice([1, 1, 1, 2, 2, 3])))


def _dictionary_text(chance: random.Random, visible: list[str], tokens: Sequence[str]) -> str:
    words = chance.randint(1, 2) if " " in tokens else 1
    return " ".join("".join(chance.choices(visible, k=chance.randint(2, 7))) for _ in range(words))


def _render(text: str, file: Path, chance: random.Random) -> bytes:
    font = _font(file, chance.randint(20, 30))
    left, top, right, bottom = font.getbbox(text)
    # Detectors crop to the ink or to the line's height; the model should know both.
    if chance.random() < 0.5:
        _, line_top, _, line_bottom = font.getbbox("Ay")
        top, bottom = min(top, line_top), max(bottom, line_bottom)
    margins = [chance.randint(1, 7) for _ in range(4)]
    size = (int(right - left) + sum(margins[:2]), int(bottom - top) + sum(margins[2:]))
    image = Image.new("L", size, chance.randint(170, 255))
    corner = (margins[0] - left, margins[2] - top)
    ImageDraw.Draw(image).text(corner, text, fill=chance.randint(0, 90), font=font)
    encoded = io.BytesIO()
    image.save(encoded, "JPEG", quality=chance.randint(50, 95))
    return encoded.getvalue()


@cache
def _words() -> list[str]:
    # Python's own help texts are the one body of English that every installation has.
    return sorted(set(re.findall(r"\b[a-z]{2,9}\b", " ".join(topics.values()))))


@cache
def _glyphs() -> dict[Path, set[str]]:
    files = sorted(file for file in _FONT_FOLDER.iterdir() if _FONT_NAMES.fullmatch(file.name))
    return {file: set(map(chr, FT2Font(str(file)).get_charmap())) for file in files}


def _fonts_with(text: str) -> list[Path]:
    return [file for file, glyphs in _glyphs().items() if glyphs.issuperset(text)]


@cache
def _font(file: Path, size: int) -> ImageFont.FreeTypeFont:
    # The basic layout forms no ligatures, and is the same on every machine.
    return ImageFont.truetype(file, size, layout_engine=ImageFont.Layout.BASIC)
