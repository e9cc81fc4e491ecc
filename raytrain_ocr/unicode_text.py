"""What Unicode says of a label: its normal form, whether it shows, and its order in an image."""

import re
import unicodedata
from collections import Counter
from collections.abc import Iterable
from typing import Literal

from bidi import get_display

Direction = Literal["ltr", "rtl"]

# No-break and thin spaces look like a plain one. U+3000 is twice as wide, and stays.
_SPACES = re.compile("[\u00a0\u2000-\u200a\u202f\u205f]")
_RIGHT_TO_LEFT = {"R", "AL", "AN"}  # Hebrew letters, Arabic letters and Arabic digits.
# Invisible characters of the first two classes, and one that forces right-to-left order.
_MARKS, _OVERRIDE = {"R": "\u200f", "AL": "\u061c"}, "\u202e"


def normalize(text: str) -> str:
    """NFC, with plain spaces."""
    return text if text.isascii() else _SPACES.sub(" ", unicodedata.normalize("NFC", text))


def is_visible(text: str) -> bool:
    return any(unicodedata.category(c) not in ("Zs", "Zl", "Zp", "Cc", "Cf") for c in text)


def has_right_to_left(text: str) -> bool:
    return not text.isascii() and not _RIGHT_TO_LEFT.isdisjoint(_classes(text))


def main_direction(texts: Iterable[str]) -> Direction:
    """That of most letters in the lines that have any right-to-left ones."""
    counts = Counter(kind for text in texts if has_right_to_left(text) for kind in _classes(text))
    return "rtl" if counts["R"] + counts["AL"] > counts["L"] else "ltr"


def line_direction(text: str, if_mixed: Direction) -> Direction:
    """It depends on the letters and not on their order, so both orders of a line agree on it."""
    if not has_right_to_left(text):
        return "ltr"
    return if_mixed if "L" in _classes(text) else "rtl"


def visual_order(text: str, if_mixed: Direction) -> str:
    """From left to right as an image shows it, with mirrored brackets (unicode.org/reports/tr9)."""
    return _display(text, line_direction(text, if_mixed)) if has_right_to_left(text) else text


def logical_order(shown: str, if_mixed: Direction) -> str:
    """The text that `visual_order` turns into `shown`. If there are several, the simplest.

    The algorithm has no inverse, but it nearly undoes itself. So it is run in three ways, and
    each result is checked by displaying it.
    """
    if not has_right_to_left(shown):
        return shown
    direction = line_direction(shown, if_mixed)
    candidates = (
        _display(shown, direction),
        _without_marks(_display(_with_marks(shown), direction)),
        _flipped(_display(_flipped(shown), direction)),
    )
    return next((text for text in candidates if _display(text, direction) == shown), candidates[0])


def _with_marks(shown: str) -> str:
    """A number is laid out by the script that precedes it, which in the image is on its right."""
    pieces, mark = [], _MARKS["R"]
    for character, kind in zip(shown[::-1], _classes(shown)[::-1], strict=True):
        if kind in _MARKS:
            pieces.append(mark)
            mark = _MARKS[kind]
        pieces.append(character)
    return mark + "".join(reversed(pieces))


def _without_marks(text: str) -> str:
    return text.replace(_MARKS["R"], "").replace(_MARKS["AL"], "")


def _flipped(text: str) -> str:
    """Reversed, with its brackets mirrored."""
    return _display(_OVERRIDE + text, "rtl").replace(_OVERRIDE, "")


def _display(text: str, direction: Direction) -> str:
    return str(get_display(text, base_dir="R" if direction == "rtl" else "L"))


def _classes(text: str) -> list[str]:
    return list(map(unicodedata.bidirectional, text))
