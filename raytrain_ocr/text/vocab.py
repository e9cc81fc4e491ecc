"""Converts between text and class ids."""

import re
import unicodedata
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Literal

from raytrain_ocr.text import latex
from raytrain_ocr.text import unicode as unicode_text
from raytrain_ocr.text.unicode import Direction

Tokenizer = Literal["characters", "words", "latex"]

# Class 0 is CTC's blank, and also a decoder's start and end token. The other tokens start at 1.
BLANK = 0
FEW_SPACES = 0.03  # As a share of some labels' characters. Lines of text have a tenth or more.

_TOKENIZERS: dict[Tokenizer, tuple[Callable[[str], list[str]], Callable[[Sequence[str]], str]]] = {
    # Spaces at either end of a line are dropped, because an image cannot show them.
    "characters": (lambda text: list(text.strip(" \t")), "".join),
    "words": (str.split, " ".join),
    "latex": (latex.split, latex.join),
}


@dataclass(frozen=True)
class Vocabulary:
    """A model's tokens, and the rules that turn a label into class ids and back.

    Labels are in logical (reading) order. Class ids are in visual order, from left to right in the
    image. The two differ only for right-to-left scripts.
    """

    tokens: tuple[str, ...]
    tokenizer: Tokenizer = "characters"
    direction: Direction = "ltr"  # With `bidi`, it applies only to lines that mix directions.
    bidi: bool = False  # Whether Unicode's bidirectional algorithm gives the visual order.
    normalize: bool = False  # Whether labels are converted to NFC, with plain spaces.
    by_line: bool = False  # Whether a mixed line that is mainly left to right overrules `rtl`.

    def tokens_in(self, labels: Iterable[str]) -> list[str]:
        """Returns the sorted tokens that a vocabulary needs in order to encode the labels."""
        return sorted(
            {token for label in labels for token in self._visual_tokens(self.clean(label))}
        )

    @property
    def classes(self) -> int:
        """The number of classes, including BLANK."""
        return len(self.tokens) + 1

    @cached_property
    def ids(self) -> dict[str, int]:
        return {token: index for index, token in enumerate(self.tokens, start=1)}

    def clean(self, text: str) -> str:
        return unicode_text.normalize(text) if self.normalize else text

    def split(self, text: str) -> list[str]:
        """Returns the characters, words or LaTeX tokens in reading order. Metrics count these."""
        return _TOKENIZERS[self.tokenizer][0](self.clean(text))

    def join(self, tokens: Sequence[str]) -> str:
        return _TOKENIZERS[self.tokenizer][1](tokens)

    def direction_of(self, text: str) -> Direction:
        return (
            unicode_text.line_direction(text, self._if_mixed(text)) if self.bidi else self.direction
        )

    def _if_mixed(self, text: str) -> Direction:
        overrules = self.by_line and unicode_text.is_mainly_left_to_right(text)
        return "ltr" if overrules else self.direction

    def targets(self, text: str) -> list[str]:
        """Returns the tokens from left to right in the image, including unknown ones."""
        text = self.clean(text)
        if not self._characters.issuperset(text) and self.normalize:
            text = "".join(map(self._decompose_if_needed, text))
        tokens = self._visual_tokens(text)
        if not self._long_entries:
            return tokens
        return [self._long_entries.get(t, t) for t in self._longest_match.findall("".join(tokens))]

    def encode(self, text: str) -> list[int]:
        """Returns class ids from left to right in the image. An unknown token raises KeyError."""
        return [self.ids[token] for token in self.targets(text)]

    def decode(self, ids: Iterable[int]) -> str:
        """Returns the text, in reading order, of class ids that do not include BLANK."""
        tokens = [self.tokens[index - 1] for index in ids]
        if self.bidi:
            visual = "".join(map(self._as_shown, tokens))
            tokens = [unicode_text.logical_order(visual.strip(" \t"), self._if_mixed(visual))]
        elif self.direction == "rtl":
            tokens = _reverse_rtl(tokens)
        return self.join(self.split(self.join(tokens)))

    def shown(self, index: int) -> str:
        """Returns the token of a class, with its characters from left to right in the image."""
        return self._as_shown(self.tokens[index - 1])

    def _as_shown(self, token: str) -> str:
        return "".join(self._visual_tokens(token)) if self.bidi and len(token) > 1 else token

    def _visual_tokens(self, text: str) -> list[str]:
        tokens = _TOKENIZERS[self.tokenizer][0](text)
        if self.bidi:
            return list(unicode_text.visual_order("".join(tokens), self._if_mixed(text)))
        return _reverse_rtl(tokens) if self.direction == "rtl" else tokens

    def _decompose_if_needed(self, character: str) -> str:
        """Splits an accented letter if the dictionary has only the letter and the accent."""
        parts = unicodedata.normalize("NFD", character)
        known = self._characters
        return parts if character not in known and known.issuperset(parts) else character

    @cached_property
    def _characters(self) -> set[str]:
        return set("".join(self.tokens))

    @cached_property
    def _long_entries(self) -> dict[str, str]:
        """Maps the visual form of each multi-character entry, such as a flag, to the entry."""
        long = [t for t in self.tokens if len(t) > 1] if self.tokenizer == "characters" else []
        return {"".join(self._visual_tokens(token)): token for token in long}

    @cached_property
    def _longest_match(self) -> re.Pattern[str]:
        entries = sorted(self._long_entries, key=len, reverse=True)
        return re.compile("|".join([*map(re.escape, entries), "."]), re.DOTALL)


# R is right-to-left, L is left-to-right, D is a digit, and S is a separator inside a number.
_BIDI_KINDS = {"R": "R", "AL": "R", "L": "L", "EN": "D", "AN": "D", "CS": "S", "ES": "S"}


def _reverse_rtl(tokens: list[str]) -> list[str]:
    """Reverses the tokens, except within numbers and runs of Latin. It is its own inverse.

    It is used for whole words, and for the characters of a model with `model.bidi: false`.
    """
    kinds = "".join(_BIDI_KINDS.get(unicodedata.bidirectional(t[0]), "N") for t in tokens)
    pieces = []
    for span in re.finditer(r"R|[^R]+", kinds):
        pattern = re.compile(r"[LD](?:.*[LD])?|." if "L" in span[0] else r"D(?:S?D)*|.")
        pieces += [tokens[slice(*run.span())] for run in pattern.finditer(kinds, *span.span())]
    return [token for piece in reversed(pieces) for token in piece]
