"""Converts a model's tokens to a dictionary of single characters, as PaddleOCR expects."""

from typing import NamedTuple

import numpy as np
import yaml
from numpy.typing import NDArray

from raytrain_ocr.inference.onnx.paddleocr import HEIGHT
from raytrain_ocr.unicode_text import visual_order
from raytrain_ocr.vocab import BLANK, Vocabulary

_HEADER = b"# Written by raytrain-ocr export.\n"


class Dictionary(NamedTuple):
    """RapidOCR's word boxes fail on a longer entry, so the graph spells each token out."""

    characters: list[str]  # Those of class 1 and up. The last one is the space.
    spellings: NDArray[np.int32]  # (the model's classes, longest), padded with BLANK.

    @classmethod
    def of(cls, vocab: Vocabulary) -> "Dictionary":
        spelled = ["", *(_spell(token, vocab) for token in vocab.tokens)]
        characters = [*dict.fromkeys("".join(spelled).replace(" ", "")), " "]
        ids = {character: index for index, character in enumerate(characters, start=1)}
        spellings = np.full((len(spelled), max(map(len, spelled))), BLANK, np.int32)
        for row, text in zip(spellings, spelled, strict=True):
            row[: len(text)] = [ids[character] for character in text]
        return cls(characters, spellings)


def settings(vocab: Vocabulary) -> bytes:
    """Returns the `inference.yml` that PaddleOCR 3 reads from the model's folder."""
    # PaddleOCR takes only the names of its own models, and reorders text only for the Arabic ones.
    name = "arabic_PP-OCRv5_mobile_rec" if vocab.direction == "rtl" else "PP-OCRv6_medium_rec"
    steps = [
        {"DecodeImage": {"channel_first": False, "img_mode": "BGR"}},
        {"RecResizeImg": {"image_shape": [3, HEIGHT, 320]}},
    ]
    characters = Dictionary.of(vocab).characters[:-1]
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


def _spell(token: str, vocab: Vocabulary) -> str:
    """Returns the token's characters from left to right in the image, and any space after it."""
    separator = vocab.join([token, "a"])[len(token) : -1]
    # The dictionary is stored one entry to a line, so a line break must become a space.
    text = "".join(c if c.splitlines() == [c] else " " for c in vocab.clean(token))
    is_reordered = len(text) > 1 and (vocab.bidi or vocab.direction == "rtl")
    return (visual_order(text, vocab.direction) if is_reordered else text) + separator
