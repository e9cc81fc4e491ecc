"""Runs an exported model with ONNX Runtime."""

import base64
import json
import os

import numpy as np
import safetensors.torch
import torch

from raytrain_ocr.config import CtcConfig, ImageConfig
from raytrain_ocr.config.stored import stored_config
from raytrain_ocr.data.loading.batch import Images
from raytrain_ocr.errors import InputError
from raytrain_ocr.format_version import check_format
from raytrain_ocr.location import Location
from raytrain_ocr.models.ctc.decoding import CtcDecoder
from raytrain_ocr.models.ctc.language_model import LanguageModel
from raytrain_ocr.models.recognizer import Outputs, Prediction, TextDecoder
from raytrain_ocr.models.vit.beam_search import until_end
from raytrain_ocr.onnx_session import EXPORT_METADATA, open_session

FORMAT_VERSION = 2
SUFFIX = ".onnx"


class Exported:
    """An ONNX file from `export`. For prediction, it is used like a `Recognizer`.

    Args:
        content: The bytes of the file.
        file: Its location, for error messages.
    """

    device = torch.device("cpu")
    cached_tokens = 0

    def __init__(self, content: bytes, file: Location) -> None:
        self.session = open_session(content, file)
        try:
            metadata = json.loads(self.session.get_modelmeta().custom_metadata_map[EXPORT_METADATA])
            check_format(metadata, FORMAT_VERSION, file)
            self.config = stored_config({"model": metadata["model"]})
            self.vocab = self.config.model.vocabulary(metadata["tokens"])
            tensors = safetensors.torch.load(base64.b64decode(metadata["language"]))
            self.language = LanguageModel.stored(tensors, self.vocab)
        except (ValueError, KeyError, TypeError):
            raise InputError(
                f"{file} lacks the dictionary and preprocessing that `raytrain-ocr export` stores."
            ) from None

    @property
    def image(self) -> ImageConfig:
        return self.config.model.image

    def infer(self, images: Images) -> Outputs:
        """Runs the graph on images of (batch, height, width, channels).

        Returns:
            With CTC, the logits, (batch, frames, classes). For a ViT, the tokens,
            (batch, steps), and the log-probability of each text, (batch,).
        """
        inputs = {name: tensor.numpy() for name, tensor in images._asdict().items()}
        return tuple(torch.from_numpy(output) for output in self.session.run(None, inputs))

    def build_decoder(self, language: LanguageModel) -> TextDecoder:
        """Builds the decoder that turns the outputs of `infer` into text."""
        if isinstance(self.config.model, CtcConfig):
            return CtcDecoder(self.config.model, self.vocab, language)
        return self._decode_tokens

    def _decode_tokens(self, outputs: Outputs) -> list[Prediction]:
        """Converts a ViT's tokens to text. The beam search has already run inside the graph."""
        tokens, log_probabilities = outputs
        confidences = np.exp(log_probabilities.numpy()).tolist()
        return [
            Prediction(self.vocab.decode(until_end(ids)), confidence)
            for ids, confidence in zip(tokens.tolist(), confidences, strict=True)
        ]


def read_export(place: str | os.PathLike[str]) -> bytes | None:
    """Returns the content of the file if `export` wrote it, and None for any other model."""
    if not os.fspath(place).lower().endswith(SUFFIX) or "hf://" in os.fspath(place):
        return None
    file = Location.of(place)
    content = file.read() if file.info().is_file else b""
    return content if EXPORT_METADATA.encode() in content else None
