"""Converts a model's tokens to a dictionary, as PaddleOCR expects it."""

from typing import NamedTuple

import numpy as np
import yaml
from numpy.typing import NDArray

from raytrain_ocr.exporting.paddleocr import HEIGHT
from raytrain_ocr.text.unicode import visual_order
from raytrain_ocr.text.vocab import BLANK, Vocabulary

_HEADER = b"# Written by raytrain-ocr export.\n"


class Dictionary(NamedTuple):
    """It keeps the numbering of a model of characters, so that its base's dictionary still fits.

    RapidOCR's word boxes fail on an entry of several characters. So the graph spells a token out,
    if the dictionary has its characters.
    """

    entries: list[str]  # Those of class 1 and up. PaddleOCR adds the space as the last class.
    spellings: NDArray[np.int32]  # (the model's classes, longest), padded with BLANK.
    space: int  # The class that the graph gives for a space.

    @classmethod
    def of(cls, vocab: Vocabulary) -> "Dictionary":
        texts = [_spell(token, vocab) for token in vocab.tokens]
        if vocab.tokenizer == "characters":
            pairs = zip(vocab.tokens, texts, strict=True)
            entries = [token if _is_one_character(token) else text for token, text in pairs]
            entries = entries[:-1] if entries[-1:] == [" "] else entries
        else:
            entries = list(dict.fromkeys("".join(texts).replace(" ", "")))
        ids = {entry: index for index, entry in enumerate(entries, start=1)}
        # Fine-tuning adds characters after the base's space, which must keep its number. A space
        # before all else gives way to the last class, which no reader of the file can strip.
        if " " not in vocab.tokens[1:-1]:
            ids[" "] = len(entries) + 1
        rows = [
            [ids[character] for character in text] if ids.keys() >= set(text) else [own]
            for own, text in enumerate(["", *texts])
        ]
        spellings = np.full((len(rows), max(map(len, rows))), BLANK, np.int32)
        for spelling, row in zip(spellings, rows, strict=True):
            spelling[: len(row)] = row
        return cls(entries, spellings, ids[" "])

    @property
    def classes(self) -> int:
        return len(self.entries) + 2

    @property
    def text(self) -> str:
        return "\n".join(self.entries)


def settings(vocab: Vocabulary) -> bytes:
    """Returns the `inference.yml` that PaddleOCR 3 reads from the model's folder."""
    # PaddleOCR takes only the names of its own models, and reorders text only for the Arabic ones.
    name = "arabic_PP-OCRv5_mobile_rec" if vocab.direction == "rtl" else "PP-OCRv6_medium_rec"
    steps = [
        {"DecodeImage": {"channel_first": False, "img_mode": "BGR"}},
        {"RecResizeImg": {"image_shape": [3, HEIGHT, 320]}},
    ]
    characters = Dictionary.of(vocab).entries
    content = {
        "Global": {"model_name": name},
        "PreProcess": {"transform_ops": steps},
        "PostProcess": {"name": "CTCLabelDecode", "character_dict": characters},
    }
    # With quotes, every version of YAML reads an entry such as `y` or `=` as text.
    quoted = yaml.safe_dump(content, default_style='"', allow_unicode=True, sort_keys=False)
    return _HEADER + quoted.encode()


def is_our_settings(content: bytes) -> bool:
    return content.startswith(_HEADER)


def _is_one_character(token: str) -> bool:
    return len(token) == 1 and token.splitlines() == [token]


def _spell(token: str, vocab: Vocabulary) -> str:
    """Returns the token's characters from left to right in the image, and any space after it."""
    separator = vocab.join([token, "a"])[len(token) : -1]
    # The dictionary is stored one entry to a line, so a line break must become a space.
    text = "".join(c if _is_one_character(c) else " " for c in vocab.clean(token))
    is_reordered = len(text) > 1 and (vocab.bidi or vocab.direction == "rtl")
    return (visual_order(text, vocab.direction) if is_reordered else text) + separator
