"""Runs a network with ONNX Runtime."""

from collections.abc import Iterable
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from raytrain_ocr.config import CtcConfig
from raytrain_ocr.data.images import Pixels
from raytrain_ocr.data.loading.canvas import Size
from raytrain_ocr.decoding.ctc import CtcDecoder
from raytrain_ocr.decoding.decoded import Outputs, TextDecoder
from raytrain_ocr.decoding.language_model import LanguageModel
from raytrain_ocr.errors import RunError, first_line
from raytrain_ocr.files.location import Location
from raytrain_ocr.inference.engine import Engine, reader_config
from raytrain_ocr.networks.ctc.converted import Converted
from raytrain_ocr.networks.refusal import running
from raytrain_ocr.runtime.onnx_session import open_session
from raytrain_ocr.runtime.process import usable_cores

# A chunk's images times the file's bytes. A small model gets longer chunks, which fill its batches.
CHUNK_WORK = 2**29


class OnnxEngine(Engine):
    """Runs a graph whose inputs are `pixels` and `extents`. A subclass first calls `_open`."""

    is_concurrent = True

    def _open(self, content: bytes, file: Location) -> None:
        self._content, self._file = content, file
        self._session = open_session(content, file, threads=1)
        self.chunk_size = min(max(CHUNK_WORK // len(content), 4), 256)

    def infer(self, pixels: Pixels, extents: NDArray[np.int64], alone: bool = False) -> Outputs:
        session = self._on_all_cores if alone else self._session
        try:
            return tuple(session.run(None, {"pixels": pixels, "extents": extents}))
        except Exception as error:  # ONNX Runtime's exceptions have no other common base class.
            raise RunError(
                f"{self._file} fails on images of {pixels.shape[2]} by {pixels.shape[1]} pixels: "
                f"{first_line(error)}"
            ) from None

    @cached_property
    def _on_all_cores(self) -> Any:
        return open_session(self._content, self._file, threads=usable_cores())


class ConvertedEngine(OnnxEngine):
    """Its output is the probabilities, since ONNX Runtime's softmax is faster than NumPy's."""

    def __init__(self, model: Converted, overrides: Iterable[str] = ()) -> None:
        super().__init__(str(model.folder), reader_config(model.config, overrides), model.vocab)
        with running(model.folder):
            self._open(model.probabilities_graph(), model.folder)
        model.check(lambda pixels, extents: self.infer(pixels, extents)[0])

    def batch_size(self, canvas: Size) -> int:
        return 1  # One line's activations already fill a core's cache.

    def build_decoder(self, language: LanguageModel) -> TextDecoder:
        assert isinstance(self.config.model, CtcConfig)
        return CtcDecoder(self.config.model, self.vocab, language, takes_logits=False)
