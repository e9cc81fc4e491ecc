"""The base class of a network that finds the tokens of its text by itself, without CTC."""

from abc import abstractmethod
from typing import Any

import torch.nn.functional as F
from torch import Tensor

from raytrain_ocr.data.loading.batch import Images
from raytrain_ocr.data.loading.canvas import Size
from raytrain_ocr.decoding.decoded import Decoded, Outputs, TextDecoder, decode_generated
from raytrain_ocr.decoding.language_model import LanguageModel
from raytrain_ocr.networks.recognizer import Features, Recognizer
from raytrain_ocr.text.vocab import BLANK


class TokenRecognizer(Recognizer):
    """A subclass has `encode`, `loss`, `generate` and `too_long`. Decoding and export follow.

    The ids of tokens start at 1. Id 0 pads a label, and ends a text.
    """

    @abstractmethod
    def generate(self, features: Features) -> tuple[Tensor, Tensor]:
        """Returns the likeliest ids and the log-probability of each, both (batch, steps).

        To be exported, it must not branch on the value of a tensor.
        """

    def fault_in(self, features: Features, canvas: Size) -> str | None:
        ids, log_probs = self.generate(features)
        if ids.ndim == 2 and ids.shape == log_probs.shape and not (log_probs > 1e-3).any():
            return None
        return "must return ids and their log-probabilities from `generate`, both (batch, steps)"

    def build_decoder(self, language: LanguageModel | None = None) -> TextDecoder:
        return self._decode

    def onnx_graph(self) -> Any:
        from raytrain_ocr.networks.tracing import trace_prediction

        names = ["tokens", "log_probability", "token_log_probabilities"]
        # With one width, the network may flatten its image, which fixes that width.
        any_width = len({width for _, width in self.image.sizes}) > 1
        return trace_prediction(self, lambda x: self._scored(self.encode(x)), names, any_width)

    def export_difference(self, images: Images, exported: list[Tensor]) -> float:
        """Returns the largest difference in the mean log-probability of a text's steps."""
        ids, totals, _ = self._scored(self.encode(images))
        return ((totals - exported[1]).abs().max() / ids.shape[1]).item()

    def _scored(self, features: Features) -> tuple[Tensor, Tensor, Tensor]:
        """Returns the outputs of an export, which `decode_generated` takes."""
        ids, log_probs = self.generate(features)
        log_probs = log_probs.float().nan_to_num(-1e9)  # A diverged model has probability 0.
        has_ended = F.pad((ids == BLANK).cumsum(1), (1, 0))[:, :-1] > 0
        return ids, log_probs.masked_fill(has_ended, 0).sum(1), log_probs

    def _decode(self, outputs: Outputs, with_tokens: bool = False) -> list[Decoded]:
        found = tuple(part.detach().cpu().numpy() for part in self._scored(outputs))
        return decode_generated(self.vocab, found, with_tokens)
