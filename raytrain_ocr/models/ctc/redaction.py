"""Takes numbers, codes and addresses out of a text before its n-grams are counted."""

import re
import unicodedata
from collections.abc import Sequence

from raytrain_ocr.vocab import BLANK, Vocabulary

HIDDEN = -2  # Stands for each letter of a code or an address.

# In a shape, `0` is a digit and `a` a letter. These mark a number, an e-mail address or a URL.
_IDENTIFIER = re.compile(r"0|.@|@.|://|a\.aa")
_WORD = re.compile(r"\S+")


class Redactor:
    """Makes all digits one symbol, and hides the letters of each word that is an identifier."""

    def __init__(self, vocab: Vocabulary) -> None:
        shapes = {n: "".join(map(_shape, token)) for token, n in vocab.ids.items()}
        digits = [n for n, shape in shapes.items() if _IDENTIFIER.search(shape)]
        self.symbols = list(range(vocab.classes))  # What stands for each class.
        for n in digits:
            self.symbols[n], shapes[n] = digits[0], "0"
        # Where a token is a word or a part of a formula, no run of tokens is a word.
        spelled = vocab.tokenizer not in ("words", "latex")
        self._shapes = {n: shape[0] if spelled else " " for n, shape in shapes.items()}
        self._shapes[BLANK] = " "

    def redact(self, ids: Sequence[int]) -> tuple[int, ...]:
        symbols, shape = [self.symbols[n] for n in ids], "".join(self._shapes[n] for n in ids)
        for word in _WORD.finditer(shape):
            if "a" in word[0] and _IDENTIFIER.search(word[0]):
                for place in range(*word.span()):
                    if shape[place] == "a":
                        symbols[place] = HIDDEN
        return tuple(symbols)


def _shape(character: str) -> str:
    if character.isnumeric():
        return "0"
    if unicodedata.category(character)[0] not in "LM":
        return unicodedata.normalize("NFKC", character)[0]  # A full-width `@` is an `@`.
    # Chinese and Japanese have no spaces, and one digit must not hide a whole line of them.
    return " " if unicodedata.east_asian_width(character) == "W" else "a"
