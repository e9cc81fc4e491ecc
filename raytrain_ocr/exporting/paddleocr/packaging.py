"""Converts an export to PaddleOCR's format, and says what that format cannot keep."""

import logging

import onnx

from raytrain_ocr.config import CtcConfig
from raytrain_ocr.decoding.ctc import CtcDecoder
from raytrain_ocr.decoding.language_model import LanguageModel
from raytrain_ocr.exporting.measuring import Candidate
from raytrain_ocr.exporting.paddleocr import HEIGHT
from raytrain_ocr.exporting.paddleocr.graph import paddleocr_graph
from raytrain_ocr.exporting.paddleocr.running import PaddleocrFile
from raytrain_ocr.files.location import Location
from raytrain_ocr.inference.engine import Engine

log = logging.getLogger(__name__)


class PaddleocrPackager:
    """
    Args:
        checkpoint: A CTC model.
        language: Its language model, as it is exported.
        file: Where the result will be written, for messages.
    """

    def __init__(self, checkpoint: Engine, language: LanguageModel, file: Location) -> None:
        config, vocab = checkpoint.config.model, checkpoint.vocab
        assert isinstance(config, CtcConfig)
        self._checkpoint, self._config, self._file = checkpoint, config, file
        searches = CtcDecoder(config, vocab, language).beam_width > 1
        self._ngrams = language.ngrams if searches else None
        if language.lexicon:
            log.warning("PaddleOCR's format cannot hold the lexicon, so any word may be predicted.")
        if config.image.fit == "keep":
            log.warning(
                f"This model keeps each image's scale, but PaddleOCR makes every line {HEIGHT} "
                "pixels high. Give --data to see what that costs."
            )
        if vocab.direction == "rtl":
            log.warning("For text in reading order, set RapidOCR's Rec.lang_type to arabic.")

    def __call__(self, network: bytes) -> Candidate:
        """Converts the bytes of an export in this package's own format."""
        converted = self._convert(network)
        return Candidate(converted.content, converted.predict)

    def check(self, network: bytes) -> None:
        self._convert(network).check(self._checkpoint)

    def _convert(self, network: bytes) -> PaddleocrFile:
        vocab = self._checkpoint.vocab
        graph = paddleocr_graph(onnx.load_from_string(network), self._config, vocab, self._ngrams)
        return PaddleocrFile(graph.SerializeToString(), self._file, vocab)
