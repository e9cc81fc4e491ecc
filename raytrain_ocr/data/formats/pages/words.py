"""Makes a line's text from its words, for the formats that need not mark the spaces."""

import re
import unicodedata
from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

from raytrain_ocr.data.sample import Outline

_MIN_SPACE = 1 / 8  # Of the words' height. A printed space is about twice as wide.


class Word(NamedTuple):
    text: str
    box: Outline  # Its top left and bottom right corners, or nothing.


def join_words(words: Sequence[Word]) -> str:
    """Puts a space between words, but not beside punctuation whose box touches its neighbour's."""
    words = [word._replace(text=word.text.strip()) for word in words if word.text.strip()]
    pairs, touching = list(pairwise(words)), _touching(words)
    ends = [(first.text[-1], second.text[0]) for first, second in pairs]
    # Some tools stretch each box to the next word. Those show the spaces no better than no boxes.
    if touching is None or (all(touching) and any(_are_two_words(*end) for end in ends)):
        joined = [_is_never_spaced(*end) for end in ends]
    else:
        joined = [t and not _are_two_words(*end) for t, end in zip(touching, ends, strict=True)]
    gaps = ["", *("" if is_joined else " " for is_joined in joined)]
    return "".join(gap + word.text for gap, word in zip(gaps, words, strict=False))


def with_visible_hyphen(text: str) -> str:
    """A soft hyphen is printed where it ends a line."""
    return re.sub(r"-?\u00ad\s*$", "-", text)


def _touching(words: Sequence[Word]) -> list[bool] | None:
    """Returns whether each word touches the next, in any direction, or None if a box is missing."""
    if not words or not all(word.box for word in words):
        return None
    boxes = [(*word.box[0], *word.box[1]) for word in words]
    height = max(min(right - left, bottom - top) for left, top, right, bottom in boxes)
    # A comma lies below its word, so only the distance along the line counts.
    extents = [max(b[n + 2] for b in boxes) - min(b[n] for b in boxes) for n in (0, 1)]
    n = int(extents[1] > 2 * extents[0])
    return [max(b[n] - a[n + 2], a[n] - b[n + 2]) < _MIN_SPACE * height for a, b in pairwise(boxes)]


def _are_two_words(last: str, first: str) -> bool:
    """Returns whether both characters are letters or digits of a script that uses spaces."""
    return all(
        unicodedata.category(c)[0] in "LMN" and unicodedata.east_asian_width(c) not in "WF"
        for c in (last, first)
    )


def _is_never_spaced(last: str, first: str) -> bool:
    """Other marks differ between languages: French has a space before a colon."""
    return last in "([" or first in ",.)]"
