"""Runs a file from `export` with ONNX Runtime."""

import base64
import json
import math
import os
from collections.abc import Iterable
from functools import partial
from typing import NamedTuple

import safetensors.numpy
from safetensors import SafetensorError

from raytrain_ocr.config import CtcConfig
from raytrain_ocr.config.stored import stored_config
from raytrain_ocr.data.loading.canvas import Size
from raytrain_ocr.data.trained_on import SeenImages
from raytrain_ocr.decoding.calibration import Calibration
from raytrain_ocr.decoding.ctc import CtcDecoder
from raytrain_ocr.decoding.decoded import TextDecoder, decode_generated
from raytrain_ocr.decoding.language_model import LanguageModel
from raytrain_ocr.errors import InputError
from raytrain_ocr.files.format_version import check_format
from raytrain_ocr.files.location import Location
from raytrain_ocr.inference.engine import OVERRIDABLE_KEYS, reader_config
from raytrain_ocr.inference.onnx_engine import OnnxEngine
from raytrain_ocr.runtime.onnx_session import EXPORT_METADATA

FORMAT_VERSION = 2
SUFFIX = ".onnx"
# A batch's pixels times the file's bytes. A larger batch would no longer fit in a core's cache.
BATCH_WORK = 2**38


class ExportFile(NamedTuple):
    content: bytes
    file: Location


class ExportedEngine(OnnxEngine):
    """With CTC, its output is the logits, (batch, frames, classes). A decoder gives the tokens,
    (batch, steps), and the log-probability of each text, (batch,).
    """

    def __init__(self, content: bytes, file: Location, overrides: Iterable[str] = ()) -> None:
        self._open(content, file)
        try:
            metadata = json.loads(
                self._session.get_modelmeta().custom_metadata_map[EXPORT_METADATA]
            )
            check_format(metadata, FORMAT_VERSION, file)
            if metadata.get("format") == "paddleocr":
                raise InputError(
                    f"{file} is an export for RapidOCR and PaddleOCR. Give the checkpoint that it "
                    "came from, or export that without --format."
                )
            stored = stored_config({"model": metadata["model"]})
            vocab = stored.model.vocabulary(metadata["tokens"])
            arrays = safetensors.numpy.load(base64.b64decode(metadata["language"]))
            calibration = Calibration(tuple(metadata.get("calibration", ())))
            seen = SeenImages.from_text(metadata.get("trained_on", ""))
            language = LanguageModel.stored(arrays, vocab)
        except (ValueError, LookupError, TypeError, AttributeError, SafetensorError):
            raise InputError(
                f"{file} lacks the dictionary and preprocessing that `raytrain-ocr export` stores."
            ) from None
        is_ctc = isinstance(stored.model, CtcConfig)
        classes = self._session.get_outputs()[0].shape[-1]
        if is_ctc and isinstance(classes, int) and classes != vocab.classes:
            raise InputError(
                f"{file} is damaged: its dictionary does not fit its {classes} classes."
            )
        self.has_tokens = is_ctc or len(self._session.get_outputs()) > 2  # Format 1 has two.
        fixed = {"cluster.device"} if is_ctc else {"cluster.device", "model.beam"}
        config = reader_config(stored, overrides, OVERRIDABLE_KEYS - fixed, "export")
        super().__init__(str(file), config, vocab, language, calibration, seen)

    def batch_size(self, canvas: Size) -> int:
        return max(BATCH_WORK // len(self._content) // math.prod(canvas), 1)

    def build_decoder(self, language: LanguageModel) -> TextDecoder:
        if isinstance(self.config.model, CtcConfig):
            return CtcDecoder(self.config.model, self.vocab, language)
        return partial(decode_generated, self.vocab)


def read_export(place: str | os.PathLike[str]) -> ExportFile | None:
    """Returns the file if `export` wrote it, and None for any other model."""
    if not os.fspath(place).lower().endswith(SUFFIX) or "hf://" in os.fspath(place):
        return None
    file = Location.of(place)
    content = file.read() if file.info().is_file else b""
    return ExportFile(content, file) if EXPORT_METADATA.encode() in content else None
