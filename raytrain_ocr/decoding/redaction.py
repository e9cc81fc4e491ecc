"""Removes numbers, codes and addresses from a text before its n-grams are counted."""

import re
import unicodedata
from collections.abc import Sequence

from raytrain_ocr.text.vocab import BLANK, Vocabulary

HIDDEN = -2  # Stands for each letter of a code or an address.

# In the shape of a text, `0` stands for a digit and `a` for a letter. These patterns mark a number,
# an e-mail address or a URL.
_IDENTIFIER = re.compile(r"0|.@|@.|://|a\.aa")
_WORD = re.compile(r"\S+")


class Redactor:
    """Maps all digits to one symbol, and hides the letters of each word that is an identifier."""

    def __init__(self, vocab: Vocabulary) -> None:
        shapes = {n: "".join(map(_shape, token)) for token, n in vocab.ids.items()}
        digits = [n for n, shape in shapes.items() if _IDENTIFIER.search(shape)]
        self.symbols = list(range(vocab.classes))  # The symbol that replaces each class.
        for n in digits:
            self.symbols[n], shapes[n] = digits[0], "0"
        # If tokens are whole words or parts of a formula, neighbouring tokens do not form a word.
        spelled = vocab.tokenizer not in ("words", "latex")
        self._shapes = {n: shape[0] if spelled else " " for n, shape in shapes.items()}
        self._shapes[BLANK] = " "

    def redact(self, ids: Sequence[int]) -> tuple[int, ...]:
        """Returns one symbol for each token, which is HIDDEN for the letters of an identifier."""
        symbols, shape = [self.symbols[n] for n in ids], "".join(self._shapes[n] for n in ids)
        for word in _WORD.finditer(shape):
            if "a" in word[0] and _IDENTIFIER.search(word[0]):
                for position in range(*word.span()):
                    if shape[position] == "a":
                        symbols[position] = HIDDEN
        return tuple(symbols)


def _shape(character: str) -> str:
    """Returns `0` for a digit, `a` for a letter, and otherwise the normalised character."""
    if character.isnumeric():
        return "0"
    if unicodedata.category(character)[0] not in "LM":
        return unicodedata.normalize("NFKC", character)[0]  # A full-width `@` is an `@`.
    # Chinese and Japanese have no spaces, and one digit must not hide a whole line of them.
    return " " if unicodedata.east_asian_width(character) == "W" else "a"
