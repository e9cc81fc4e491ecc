"""What a text decoder takes and returns."""

from collections.abc import Iterable, Sequence
from itertools import repeat, takewhile
from typing import Any, NamedTuple, Protocol

import numpy as np

from raytrain_ocr.text.vocab import BLANK, Vocabulary

# A NumPy array from ONNX Runtime, or a PyTorch tensor on any device.
Array = Any
# What a network gives to its text decoder, with the batch first. For CTC, it is the logits.
Outputs = tuple[Array, ...]


class Token(NamedTuple):
    text: str
    probability: float
    position: float | None = None  # Its middle, as a share of the canvas's width. Only CTC has it.
    class_id: int = BLANK  # Only CTC has it.


class Hypothesis(NamedTuple):
    ids: list[int]
    probability: float  # The network's own, without a language model.


class Decoded(NamedTuple):
    """The text of one image, before its confidence is calibrated."""

    text: str
    probability: float  # The network's probability for the whole text, without a language model.
    overruled: float = 0.0  # That of the best path's text, if a search has chosen another.
    tokens: Sequence[Token] = ()  # From left to right in the image, if they were asked for.


class TextDecoder(Protocol):
    def __call__(self, outputs: Outputs, with_tokens: bool = False) -> list[Decoded]:
        """Returns the text of each image of a batch."""


def generated(
    vocab: Vocabulary, ids: list[int], probability: float, of_tokens: Iterable[float] = ()
) -> Decoded:
    """Returns the text that a decoder has generated. It has tokens if `of_tokens` is given."""
    tokens = list(map(Token, map(vocab.shown, ids), of_tokens))
    return Decoded(vocab.decode(ids), probability, tokens=tokens)


def decode_generated(
    vocab: Vocabulary, outputs: Outputs, with_tokens: bool = False
) -> list[Decoded]:
    """Is the `TextDecoder` of a network or an export that has run its own search.

    Args:
        outputs: The ids, (batch, steps), the log-probability of each text, (batch,), and that of
            each token, (batch, steps).
    """
    ids, probabilities = map(until_end, outputs[0].tolist()), np.exp(outputs[1]).tolist()
    of_tokens = np.exp(outputs[2]).tolist() if with_tokens else repeat(())
    return list(map(generated, repeat(vocab), ids, probabilities, of_tokens))


def until_end(ids: Iterable[int]) -> list[int]:
    """Returns the tokens before the first end token."""
    return list(takewhile(lambda index: index != BLANK, ids))
