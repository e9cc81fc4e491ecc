"""The tokens of a LaTeX formula."""

import re
from collections.abc import Sequence

_TOKEN = re.compile(r"\\(?:begin|end)\s*\{[^{}]{1,40}\}|\\[a-zA-Z]+|\\\S|\\|\S")
_TEXT = re.compile(r"(\\(?:text(?!style)[a-z]{0,6}|[mh]box)\{)((?:[^{}]|\{[^{}]*\})*)")
_SPACE = re.compile(r"(\\[a-zA-Z]+ *|\\\S)|\\? +")
_WORD = re.compile(r"\\[a-zA-Z]+")
_DELIMITERS = (([r"\["], [r"\]"]), ([r"\("], [r"\)"]), (["$", "$"], ["$", "$"]), (["$"], ["$"]))


def split(text: str) -> list[str]:
    # Spaces mean nothing in a formula, except in `\text{if x}`, where they become `\ `.
    # `\text { i f }`, with a space before its brace, has been split into tokens already.
    text = _TEXT.sub(lambda found: found[1] + _SPACE.sub(_escape_space, found[2]), text)
    return ["".join(token.split()) for token in _TOKEN.findall(text)]


def _escape_space(found: re.Match[str]) -> str:
    return found[1] or "\\ "  # A space that only ends a command is not rendered.


def join(tokens: Sequence[str]) -> str:
    parts = []
    for token, following in zip(tokens, [*tokens[1:], ""], strict=False):
        would_merge = _WORD.fullmatch(token) and following[:1].isalpha()
        parts.append(token + " " if would_merge or token == "\\" else token)
    return "".join(parts)


def without_delimiters(tokens: list[str]) -> list[str]:
    r"""Removes `\[ \]`, `\( \)` or dollar signs, if one pair encloses all the other tokens."""
    for opening, closing in _DELIMITERS:
        inner = tokens[len(opening) : -len(closing)]
        if tokens == opening + inner + closing and closing[0] not in inner:
            return inner
    return tokens
