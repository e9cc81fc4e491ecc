"""Generates the text of synthetic lines."""

import random
import re
import string
from collections.abc import Sequence
from functools import cache
from pydoc_data.topics import topics

MAX_LINE_LENGTH = 48


class TextGenerator:
    """Varies `texts`, so that a model learns their kind of line without memorising them.

    With `space`, the spaces of the texts are kept even if the dictionary has no space.
    """

    def __init__(self, dictionary: Sequence[str] | None, texts: Sequence[str], space: bool) -> None:
        self._spaces = " " in (dictionary or ()) or (space and any(" " in text for text in texts))
        self.alphabet = [t for t in dictionary or sorted(set("".join(texts))) if t.strip()]
        known = {*self.alphabet, " "}
        self._texts = [
            line for text in texts if (line := _keep_known_words(text, known, self._spaces))
        ]
        self._words = sorted({word for text in self._texts for word in text.split()})
        self._digits = [token for token in self.alphabet if token in string.digits]
        # If all labels are in one case, the images usually show text in any case.
        joined = "".join(self.alphabet)
        self._fold = str.upper if joined.isupper() else str.lower if joined.islower() else str
        cased = (case(word) for word in _english_words() for case in (str, str.title, str.upper))
        self._english = [word for word in cased if known.issuperset(word)]

    def line(self, rng: random.Random) -> tuple[str, str]:
        """Returns a label and the text that its image shows. They differ at most in letter case."""
        if self._texts:
            label = self._vary_text(rng)
            return label, self._random_case(label, rng)
        label = self._random_words(rng) if self.alphabet else english_line(rng)
        return label, label

    def _vary_text(self, rng: random.Random) -> str:
        """Returns part of a random text, with some of its words and digits replaced."""
        text = rng.choice(self._texts)
        start = rng.randrange(max(len(text) - MAX_LINE_LENGTH, 0) + 1)
        words = text[start : start + MAX_LINE_LENGTH].split()
        change = rng.choice([0, 0.3, 0.7])
        words = [self._word(rng) if rng.random() < change else word for word in words]
        line = " ".join(words or [self._word(rng)])
        return re.sub("[0-9]", lambda digit: self._digit(digit[0], rng), line)

    def _word(self, rng: random.Random) -> str:
        kind = rng.random()
        if kind < 0.35:
            return rng.choice(self._words)[:MAX_LINE_LENGTH]
        if kind < 0.7 and self._english:
            return rng.choice(self._english)
        return self._random_word(rng)

    def _digit(self, digit: str, rng: random.Random) -> str:
        return rng.choice(self._digits) if rng.random() < 0.5 else digit

    def _random_word(self, rng: random.Random) -> str:
        return "".join(rng.choices(self.alphabet, k=rng.randint(2, 7)))

    def _random_words(self, rng: random.Random) -> str:
        count = rng.randint(1, 2) if self._spaces else 1
        return " ".join(self._random_word(rng) for _ in range(count))

    def _random_case(self, label: str, rng: random.Random) -> str:
        shown = rng.choice([label] * 3 + [label.title()] * 2 + [label.swapcase()])
        return shown if self._fold(shown) == label else label


def _keep_known_words(text: str, known: set[str], spaces: bool) -> str:
    return (" " * spaces).join(word for word in text.split() if known.issuperset(word))


def english_line(rng: random.Random) -> str:
    def word() -> str:
        kind = rng.random()
        if kind < 0.15:
            return f"{rng.randrange(10 ** rng.randint(1, 3))}.{rng.randrange(100):02d}"
        if kind < 0.3:
            alphabet = string.ascii_letters + string.digits * 3 + "-/:$%&#()"
            return "".join(rng.choices(alphabet, k=rng.randint(3, 7)))
        case = rng.choice([str.lower, str.lower, str.title, str.upper])
        return case(rng.choice(_english_words())) + rng.choice([""] * 12 + list(",.!?"))

    return " ".join(word() for _ in range(rng.choice([1, 1, 1, 2, 2, 3])))


@cache
def _english_words() -> list[str]:
    # Python's own help texts are the only English text that every installation has.
    return sorted(set(re.findall(r"\b[a-z]{2,9}\b", " ".join(topics.values()))))
