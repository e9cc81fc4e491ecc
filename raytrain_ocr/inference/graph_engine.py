"""Runs a model that was converted from an ONNX file with ONNX Runtime."""

from collections.abc import Iterable

from raytrain_ocr.config import CtcConfig
from raytrain_ocr.data.loading.canvas import Size
from raytrain_ocr.decoding.ctc import CtcDecoder
from raytrain_ocr.decoding.decoded import TextDecoder
from raytrain_ocr.decoding.language_model import LanguageModel
from raytrain_ocr.inference.engine import reader_config
from raytrain_ocr.inference.onnx_engine import OnnxEngine
from raytrain_ocr.networks.ctc.converted import Converted
from raytrain_ocr.networks.refusal import running


class GraphEngine(OnnxEngine):
    """Its output is the probabilities, since ONNX Runtime's softmax is faster than NumPy's."""

    def __init__(self, model: Converted, overrides: Iterable[str] = ()) -> None:
        super().__init__(str(model.folder), reader_config(model.config, overrides), model.vocab)
        assert isinstance(self.config.model, CtcConfig)
        self._model = self.config.model
        with running(model.folder):
            self._open(model.probabilities_graph(), model.folder)
        model.check(lambda pixels, extents: self.infer(pixels, extents)[0])

    def batch_size(self, canvas: Size) -> int:
        return 1  # One line's activations already fill a core's cache.

    def build_decoder(self, language: LanguageModel) -> TextDecoder:
        return CtcDecoder(self._model, self.vocab, language, takes_logits=False)
