"""Text to class ids and back."""

import re
import unicodedata
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Literal

Tokenizer = Literal["characters", "words", "latex"]
Direction = Literal["ltr", "rtl"]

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

    @classmethod
    def from_labels(cls, labels: Iterable[str], tokenizer: Tokenizer) -> "Vocabulary":
        split, _ = _TOKENIZERS[tokenizer]
        return cls(tuple(sorted({token for label in labels for token in split(label)})), tokenizer)

    @property
    def classes(self) -> int:
        return len(self.tokens) + 1

    @cached_property
    def ids(self) -> dict[str, int]:
        return {token: index for index, token in enumerate(self.tokens, start=1)}

    def split(self, text: str) -> list[str]:
        return _TOKENIZERS[self.tokenizer][0](text)

    def join(self, tokens: Sequence[str]) -> str:
        return _TOKENIZERS[self.tokenizer][1](tokens)

    def encode(self, text: str) -> list[int]:
        """From left to right in the image. Raises KeyError for an unknown token."""
        return [self.ids[token] for token in self._reordered(self.split(text))]

    def decode(self, ids: Iterable[int]) -> str:
        tokens = self._reordered([self.tokens[index - 1] for index in ids])
        return self.join(self.split(self.join(tokens)))

    def _reordered(self, tokens: list[str]) -> list[str]:
        return _mirrored(tokens) if self.direction == "rtl" else tokens


# Right-to-left, left-to-right, digit, and what may stand inside a number.
_BIDI_KINDS = {"R": "R", "AL": "R", "L": "L", "EN": "D", "AN": "D", "CS": "S", "ES": "S"}


def _mirrored(tokens: list[str]) -> list[str]:
    """Reverses all but numbers and stretches of Latin. Done twice, it changes nothing."""
    kinds = "".join(_BIDI_KINDS.get(unicodedata.bidirectional(t[0]), "N") for t in tokens)
    pieces = []
    for stretch in re.finditer(r"R|[^R]+", kinds):
        pattern = re.compile(r"[LD](?:.*[LD])?|." if "L" in stretch[0] else r"D(?:S?D)*|.")
        pieces += [tokens[slice(*run.span())] for run in pattern.finditer(kinds, *stretch.span())]
    return [token for piece in reversed(pieces) for token in piece]
