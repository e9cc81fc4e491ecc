"""A PP-OCR recogniser: the network of its ONNX file, and a classifier for the dictionary."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from torch import Tensor, nn

from raytrain_ocr.data.loading.batch import Images
from raytrain_ocr.errors import InputError
from raytrain_ocr.models.ppocr.definition import Graph
from raytrain_ocr.models.ppocr.family import PpocrConfig
from raytrain_ocr.models.ppocr.network import Network
from raytrain_ocr.networks.ctc.recognizer import CtcRecognizer
from raytrain_ocr.networks.layers import freeze
from raytrain_ocr.networks.operations import compute_dtype
from raytrain_ocr.networks.recognizer import Features
from raytrain_ocr.text.vocab import Vocabulary


class Ppocr(CtcRecognizer):
    is_proven = True

    def __init__(self, config: PpocrConfig, vocab: Vocabulary) -> None:
        super().__init__(config, vocab)
        graph = Graph.model_validate_json(config.definition)
        if any(
            h != graph.height or w % graph.stride or w < graph.height for h, w in config.image.sizes
        ):
            raise InputError(
                f"model.image.sizes: this model needs a height of {graph.height}, and a width that "
                f"is no less and is a multiple of {graph.stride}."
            )
        self._stride = graph.stride
        self.encoder = Network(graph)
        self.classifier = nn.Linear(graph.dim, vocab.classes)
        freeze(self.encoder, config.freeze_encoder)
        self._scaled: tuple[Tensor, ...] = ()

    @contextmanager
    def sharing_weights(self) -> Iterator[None]:
        self._scaled = self._scaled_weights()
        try:
            yield
        finally:
            self._scaled = ()

    def encode(self, images: Images) -> Features:
        """Returns the frames, (batch, frames, dim)."""
        weights = self._scaled or self._scaled_weights()
        bgr = self.normalize(images).to(weights[0].dtype).flip(3)
        return (self.encoder(bgr.permute(0, 3, 1, 2), weights),)

    def frames(self, width: int) -> int:
        return width // self._stride

    def onnx_graph(self) -> Any:
        from raytrain_ocr.models.ppocr.graph import ppocr_graph

        state = {name: weight.numpy() for name, weight in self.state_dict().items()}
        return ppocr_graph(self.config.definition, state)

    def _scaled_weights(self) -> tuple[Tensor, ...]:
        return self.encoder.scaled_weights(compute_dtype(self.classifier.weight))
