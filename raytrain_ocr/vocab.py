"""Text to class ids and back."""

import re
import unicodedata
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Literal

from raytrain_ocr import unicode_text
from raytrain_ocr.unicode_text import Direction

Tokenizer = Literal["characters", "words", "latex"]

# CTC's blank, and a decoder's start and end. Tokens follow from 1.
BLANK = 0

_LATEX_TOKEN = re.compile(r"\\(?:begin|end)\s*\{[^{}]{1,40}\}|\\[a-zA-Z]+|\\\S|\\|\S")
_LATEX_TEXT = re.compile(r"(\\(?:text(?!style)[a-z]{0,6}|[mh]box)\{)((?:[^{}]|\{[^{}]*\})*)")
_LATEX_SPACE = re.compile(r"(\\[a-zA-Z]+ *|\\\S)|\\? +")
_LATEX_WORD = re.compile(r"\\[a-zA-Z]+")


def _split_latex(text: str) -> list[str]:
    # Spaces mean nothing in a formula, except in `\text{if x}`, where they become `\ `.
    # `\text { i f }`, with a space before its brace, has been split into tokens already.
    text = _LATEX_TEXT.sub(lambda found: found[1] + _LATEX_SPACE.sub(_kept, found[2]), text)
    return ["".join(token.split()) for token in _LATEX_TOKEN.findall(text)]


def _kept(found: re.Match[str]) -> str:
    return found[1] or "\\ "  # A space that only ends a command is not seen.


def _join_latex(tokens: Sequence[str]) -> str:
    parts = []
    for token, following in zip(tokens, [*tokens[1:], ""], strict=False):
        runs_on = _LATEX_WORD.fullmatch(token) and following[:1].isalpha()
        parts.append(token + " " if runs_on or token == "\\" else token)
    return "".join(parts)


_TOKENIZERS: dict[Tokenizer, tuple[Callable[[str], list[str]], Callable[[Sequence[str]], str]]] = {
    # No image shows a space at either end of a line.
    "characters": (lambda text: list(text.strip(" \t")), "".join),
    "words": (str.split, " ".join),
    "latex": (_split_latex, _join_latex),
}


@dataclass(frozen=True)
class Vocabulary:
    tokens: tuple[str, ...]
    tokenizer: Tokenizer = "characters"
    direction: Direction = "ltr"
    bidi: bool = False
    normalize: bool = False

    def tokens_in(self, labels: Iterable[str]) -> list[str]:
        """Those that a vocabulary needs in order to write the labels."""
        return sorted({token for label in labels for token in self._in_image(self.clean(label))})

    @property
    def classes(self) -> int:
        return len(self.tokens) + 1

    @cached_property
    def ids(self) -> dict[str, int]:
        return {token: index for index, token in enumerate(self.tokens, start=1)}

    def clean(self, text: str) -> str:
        return unicode_text.normalize(text) if self.normalize else text

    def split(self, text: str) -> list[str]:
        """Characters, words or LaTeX's tokens, in reading order: what scores count."""
        return _TOKENIZERS[self.tokenizer][0](self.clean(text))

    def join(self, tokens: Sequence[str]) -> str:
        return _TOKENIZERS[self.tokenizer][1](tokens)

    def direction_of(self, text: str) -> Direction:
        return unicode_text.line_direction(text, self.direction) if self.bidi else self.direction

    def targets(self, text: str) -> list[str]:
        """Tokens from left to right in the image, unknown ones included."""
        text = self.clean(text)
        if not self._characters.issuperset(text) and self.normalize:
            text = "".join(map(self._spelled, text))
        tokens = self._in_image(text)
        if not self._long_entries:
            return tokens
        return [self._long_entries.get(t, t) for t in self._longest_match.findall("".join(tokens))]

    def encode(self, text: str) -> list[int]:
        """From left to right in the image. Raises KeyError for an unknown token."""
        return [self.ids[token] for token in self.targets(text)]

    def decode(self, ids: Iterable[int]) -> str:
        tokens = [self.tokens[index - 1] for index in ids]
        if self.bidi:
            shown = "".join(t if len(t) == 1 else "".join(self._in_image(t)) for t in tokens)
            tokens = [unicode_text.logical_order(shown.strip(" \t"), self.direction)]
        elif self.direction == "rtl":
            tokens = _mirrored(tokens)
        return self.join(self.split(self.join(tokens)))

    def _in_image(self, text: str) -> list[str]:
        tokens = _TOKENIZERS[self.tokenizer][0](text)
        if self.bidi:
            return list(unicode_text.visual_order("".join(tokens), self.direction))
        return _mirrored(tokens) if self.direction == "rtl" else tokens

    def _spelled(self, character: str) -> str:
        """A dictionary may list a letter and its accent, and not their composed form."""
        parts = unicodedata.normalize("NFD", character)
        known = self._characters
        return parts if character not in known and known.issuperset(parts) else character

    @cached_property
    def _characters(self) -> set[str]:
        return set("".join(self.tokens))

    @cached_property
    def _long_entries(self) -> dict[str, str]:
        """Characters of several code points, such as flags, by their order in an image."""
        long = [t for t in self.tokens if len(t) > 1] if self.tokenizer == "characters" else []
        return {"".join(self._in_image(token)): token for token in long}

    @cached_property
    def _longest_match(self) -> re.Pattern[str]:
        entries = sorted(self._long_entries, key=len, reverse=True)
        return re.compile("|".join([*map(re.escape, entries), "."]), re.DOTALL)


# Right-to-left, left-to-right, digit, and what may stand inside a number.
_BIDI_KINDS = {"R": "R", "AL": "R", "L": "L", "EN": "D", "AN": "D", "CS": "S", "ES": "S"}


def _mirrored(tokens: list[str]) -> list[str]:
    """Reverses all but numbers and stretches of Latin. Done twice, it changes nothing.

    It orders whole words, and the characters of a model with `model.bidi: false`.
    """
    kinds = "".join(_BIDI_KINDS.get(unicodedata.bidirectional(t[0]), "N") for t in tokens)
    pieces = []
    for stretch in re.finditer(r"R|[^R]+", kinds):
        pattern = re.compile(r"[LD](?:.*[LD])?|." if "L" in stretch[0] else r"D(?:S?D)*|.")
        pieces += [tokens[slice(*run.span())] for run in pattern.finditer(kinds, *stretch.span())]
    return [token for piece in reversed(pieces) for token in piece]
