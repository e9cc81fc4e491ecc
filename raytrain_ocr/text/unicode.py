"""Unicode helpers for labels: normalisation, visibility and bidirectional order.

The bidirectional algorithm is specified at https://www.unicode.org/reports/tr9/
"""

import re
import unicodedata
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Literal

from bidi import get_display

Direction = Literal["ltr", "rtl"]

# No-break and thin spaces look like a plain one. U+3000 is twice as wide, and stays.
_SPACES = re.compile("[\u00a0\u2000-\u200a\u202f\u205f]")
_RIGHT_TO_LEFT = {"R", "AL", "AN"}  # Hebrew letters, Arabic letters and Arabic digits.
# Invisible marks of the classes R and AL, and the character that forces right-to-left order.
_MARKS, _OVERRIDE = {"R": "\u200f", "AL": "\u061c"}, "\u202e"
# Two characters for each class. BN is the class of the invisible joiners.
_STAND_INS = {"L": "ab", "R": "אב", "AL": "اب", "EN": "12", "AN": "١٢", "ES": "+-", "ET": "#$"}
_STAND_INS |= {"CS": ",.", "ON": "!*", "NSM": "\u0301\u0302", "BN": "\u200c\u200d"}


def normalize(text: str) -> str:
    """Returns the text in NFC, with plain spaces in place of no-break and thin ones."""
    return text if text.isascii() else _SPACES.sub(" ", unicodedata.normalize("NFC", text))


def is_visible(text: str) -> bool:
    """Returns whether the text has any character besides spaces, control and format characters."""
    return any(unicodedata.category(c) not in ("Zs", "Zl", "Zp", "Cc", "Cf") for c in text)


def has_right_to_left(text: str) -> bool:
    return not text.isascii() and not _RIGHT_TO_LEFT.isdisjoint(_bidi_classes(text))


def main_direction(texts: Iterable[str]) -> Direction:
    """Returns the direction of most letters, counting only lines with right-to-left characters."""
    counts = Counter(
        kind for text in texts if has_right_to_left(text) for kind in _bidi_classes(text)
    )
    return "rtl" if counts["R"] + counts["AL"] > counts["L"] else "ltr"


def line_direction(text: str, if_mixed: Direction) -> Direction:
    """Returns a line's base direction, which is `if_mixed` if it has letters of both directions.

    The order of the letters does not matter, so the logical and the visual order give the same
    result.
    """
    if not has_right_to_left(text):
        return "ltr"
    return if_mixed if "L" in _bidi_classes(text) else "rtl"


def is_mainly_left_to_right(text: str) -> bool:
    """Returns whether the first letter, the last and most others run from left to right.

    The logical and the visual order give the same result.
    """
    letters = [kind == "L" for kind in _bidi_classes(text) if kind in ("L", "R", "AL")]
    return 2 * sum(letters) > len(letters) and letters[0] and letters[-1]


def visual_order(text: str, if_mixed: Direction) -> str:
    """Returns the text from left to right as an image shows it, with mirrored brackets."""
    return _display(text, line_direction(text, if_mixed)) if has_right_to_left(text) else text


def visual_indices(text: str, direction: Direction) -> list[int]:
    """Returns the indices of the characters from left to right as an image shows them.

    The library returns only text. So each character is replaced by one of two stand-ins of its
    class, which spell one bit of its index at a time. A bracket must stay in order to be paired,
    so it gets an accent as its stand-in.
    """
    pairs = [_stand_ins(*pair) for pair in zip(text, _bidi_classes(text), strict=True)]
    brackets = dict.fromkeys(ord(c) for c in text + _flip(text) if _is_bracket(c))
    ones, indices = {pair[1][-1] for pair in pairs}, [0] * len(text)
    for bit in range(len(text).bit_length()):
        spelled = "".join(pair[index >> bit & 1] for index, pair in enumerate(pairs))
        shown = _display(spelled, direction).translate(brackets)
        indices = [n | (c in ones) << bit for n, c in zip(indices, shown, strict=True)]
    return indices


def _stand_ins(character: str, kind: str) -> Sequence[str]:
    if _is_bracket(character):
        return [character + accent for accent in _STAND_INS["NSM"]]
    return _STAND_INS.get(kind, _STAND_INS["ON"])


def _is_bracket(character: str) -> bool:
    return unicodedata.category(character) in ("Ps", "Pe")


def logical_order(visual: str, if_mixed: Direction) -> str:
    """Returns the text that `visual_order` turns into `visual`, or the simplest of several.

    The algorithm has no inverse, but applying it twice nearly restores the text. So it is applied
    in three ways, and each candidate is checked by converting it back to visual order.
    """
    if not has_right_to_left(visual):
        return visual
    direction = line_direction(visual, if_mixed)
    candidates = (
        _display(visual, direction),
        _without_marks(_display(_with_marks(visual), direction)),
        _flip(_display(_flip(visual), direction)),
    )
    return next((text for text in candidates if _display(text, direction) == visual), candidates[0])


def _with_marks(visual: str) -> str:
    """Inserts invisible marks that tell each number which script precedes it.

    A number is laid out by the script before it in reading order, which in the image is on its
    right.
    """
    pieces, mark = [], _MARKS["R"]
    for character, kind in zip(visual[::-1], _bidi_classes(visual)[::-1], strict=True):
        if kind in _MARKS:
            pieces.append(mark)
            mark = _MARKS[kind]
        pieces.append(character)
    return mark + "".join(reversed(pieces))


def _without_marks(text: str) -> str:
    return text.replace(_MARKS["R"], "").replace(_MARKS["AL"], "")


def _flip(text: str) -> str:
    """Returns the text reversed, with its brackets mirrored."""
    return _display(_OVERRIDE + text, "rtl").replace(_OVERRIDE, "")


def _display(text: str, direction: Direction) -> str:
    return str(get_display(text, base_dir="R" if direction == "rtl" else "L"))


def _bidi_classes(text: str) -> list[str]:
    return list(map(unicodedata.bidirectional, text))
