"""Runs a file of PaddleOCR's format as PaddleOCR and RapidOCR do, to check it and to score it."""

import copy
import logging
import math
import unicodedata

import cv2
import numpy as np

from raytrain_ocr.data.images import Pixels, decode
from raytrain_ocr.decoding.ctc import CONFIDENT, collapse
from raytrain_ocr.decoding.decoded import Decoded
from raytrain_ocr.decoding.language_model import LanguageModel
from raytrain_ocr.errors import RunError
from raytrain_ocr.exporting.paddleocr import HEIGHT
from raytrain_ocr.files.location import Location
from raytrain_ocr.inference.engine import Engine
from raytrain_ocr.inference.pipeline import Pipeline
from raytrain_ocr.runtime.onnx_session import open_session
from raytrain_ocr.text.unicode import logical_order
from raytrain_ocr.text.vocab import Vocabulary

log = logging.getLogger(__name__)

_PROBE_TEXTS = (
    "7",
    "20",
    "abc",
    "1 95",
    "TOTAL",
    "the first",
    "3 x 48.60",
    "No 1852 of 3047 in ALL",
)


class PaddleocrFile:
    def __init__(self, content: bytes, file: Location, vocab: Vocabulary) -> None:
        self._session, self._file, self._vocab = open_session(content, file), file, vocab
        self.content = content
        entries = self._session.get_modelmeta().custom_metadata_map["character"].splitlines()
        self._characters = ["", *entries, " "]

    def predict(self, images: list[bytes]) -> list[Decoded]:
        """Returns the text of each image file. Its probability is not computed."""
        return [Decoded(self._read([decode(image, 3)])[0], math.nan) for image in images]

    def check(self, checkpoint: Engine) -> None:
        """Raises RunError unless it agrees with the checkpoint on drawn lines, in one batch.

        The two round differently as they resize. So only the lines count of which the checkpoint
        is sure, and about half of them must agree.
        """
        lines = [_draw(text) for text in _PROBE_TEXTS]
        plain = copy.copy(checkpoint)
        plain.decoder = plain.build_decoder(LanguageModel())
        expected = Pipeline(plain)(lines)
        agree = [
            _letters(result.text or "") == _letters(text)
            for result, text in zip(expected, self._read(lines), strict=True)
            if (result.probability or 0) >= CONFIDENT
        ]
        if len(agree) < 2:
            log.warning("The model cannot read the test lines. To check the file, give --data.")
        if sum(agree) < len(agree) // 2:
            raise RunError(
                f"In PaddleOCR's format, the model differs from the checkpoint on "
                f"{agree.count(False)} of {len(agree)} test lines, so {self._file} was not written."
            )

    def _read(self, lines: list[Pixels]) -> list[str]:
        widths = [math.ceil(HEIGHT * line.shape[1] / line.shape[0]) for line in lines]
        batch = np.zeros((len(lines), 3, HEIGHT, max(widths)), np.float32)
        for row, line, width in zip(batch, lines, widths, strict=True):
            resized = cv2.resize(line, (width, HEIGHT))
            row[..., :width] = resized.transpose(2, 0, 1)[::-1] / 127.5 - 1
        (probabilities,) = self._session.run(None, {"x": batch})
        texts = [
            "".join(self._characters[n] for n in ids) for ids in collapse(probabilities.argmax(2))
        ]
        if self._vocab.bidi or self._vocab.direction == "rtl":
            return [logical_order(text, self._vocab.direction_of(text)) for text in texts]
        return texts


def _draw(text: str) -> Pixels:
    font = cv2.FONT_HERSHEY_SIMPLEX
    (width, _), _ = cv2.getTextSize(text, font, 1.3, 3)
    line = np.full((HEIGHT, width + 12, 3), 240, np.uint8)
    cv2.putText(line, text, (6, 38), font, 1.3, (20, 20, 20), 3, cv2.LINE_AA)
    return line


def _letters(text: str) -> list[str]:
    """Ignores spaces, order and the composition of accents, in which the formats may differ."""
    return sorted("".join(unicodedata.normalize("NFD", text).split()))
