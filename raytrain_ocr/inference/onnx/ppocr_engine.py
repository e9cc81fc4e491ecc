"""Runs a pretrained PP-OCR model with ONNX Runtime."""

from collections.abc import Iterable

from raytrain_ocr.checkpoint import WEIGHTS
from raytrain_ocr.config import PpocrConfig
from raytrain_ocr.data.loading.canvas import Size
from raytrain_ocr.decoding.ctc import CtcDecoder
from raytrain_ocr.decoding.decoded import TextDecoder
from raytrain_ocr.decoding.language_model import LanguageModel
from raytrain_ocr.inference.engine import reader_config
from raytrain_ocr.inference.onnx.graph_ppocr import ppocr_graph
from raytrain_ocr.inference.onnx.onnx_engine import OnnxEngine
from raytrain_ocr.pretrained.ppocr import PretrainedPpocr
from raytrain_ocr.pretrained.refusal import running


class PpocrEngine(OnnxEngine):
    """Its output is the probabilities, since ONNX Runtime's softmax is faster than NumPy's."""

    def __init__(self, model: PretrainedPpocr, overrides: Iterable[str] = ()) -> None:
        super().__init__(str(model.folder), reader_config(model.config, overrides), model.vocab)
        assert isinstance(self.config.model, PpocrConfig)
        self._model = self.config.model
        with running(model.folder):
            graph = ppocr_graph(self._model.definition, model.arrays(WEIGHTS), "probabilities")
            self._open(graph.SerializeToString(), model.folder)
        model.check(lambda pixels, extents: self.infer(pixels, extents)[0])

    def batch_size(self, canvas: Size) -> int:
        return 1  # One line's activations already fill a core's cache.

    def build_decoder(self, language: LanguageModel) -> TextDecoder:
        return CtcDecoder(self._model, self.vocab, language, takes_logits=False)
