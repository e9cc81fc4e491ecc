"""Runs an exported model with ONNX Runtime."""

import base64
import json
import os
from importlib.util import find_spec

import numpy as np
import safetensors.torch
import torch

from raytrain_ocr.config import ImageConfig, SvtrConfig
from raytrain_ocr.config.stored import stored_config
from raytrain_ocr.data.loading.batch import Images
from raytrain_ocr.errors import InputError
from raytrain_ocr.format_version import check_format
from raytrain_ocr.location import Location
from raytrain_ocr.models.ctc.decoding import CtcDecoder
from raytrain_ocr.models.ctc.language_model import LanguageModel
from raytrain_ocr.models.recognizer import Outputs, Prediction, TextDecoder
from raytrain_ocr.models.vit.beam_search import until_end

FORMAT_VERSION = 2
METADATA = "raytrain_ocr"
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
        require("onnxruntime")
        import onnxruntime

        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = torch.get_num_threads()  # This follows OMP_NUM_THREADS.
        options.log_severity_level = 4  # Errors are raised, so they need no logging.
        try:
            self.session = onnxruntime.InferenceSession(content, options, ["CPUExecutionProvider"])
        except Exception as error:  # ONNX Runtime's exceptions have no other common base class.
            raise InputError(f"ONNX Runtime cannot open {file}: {str(error).strip()}") from None
        try:
            metadata = json.loads(self.session.get_modelmeta().custom_metadata_map[METADATA])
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

    @classmethod
    def open(cls, file: Location) -> "Exported":
        if not file.info().is_file:
            raise InputError(f"There is no file {file}. `raytrain-ocr export` writes one.")
        return cls(file.read(), file)

    def infer(self, images: Images) -> Outputs:
        """Runs the graph on images of (batch, height, width, channels).

        Returns:
            For an SVTR, the logits, (batch, frames, classes). For a ViT, the tokens,
            (batch, steps), and the log-probability of each text, (batch,).
        """
        inputs = {name: tensor.numpy() for name, tensor in images._asdict().items()}
        return tuple(torch.from_numpy(output) for output in self.session.run(None, inputs))

    def build_decoder(self, language: LanguageModel) -> TextDecoder:
        """Builds the decoder that turns the outputs of `infer` into text."""
        if isinstance(self.config.model, SvtrConfig):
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


def is_exported(path: str | os.PathLike[str]) -> bool:
    return os.fspath(path).lower().endswith(SUFFIX)


def require(*modules: str) -> None:
    """Raises InputError if a module of the onnx extra is missing. Call it before importing one."""
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")  # Prediction must not use the network.
    if missing := [name for name in modules if not find_spec(name)]:
        raise InputError(
            f"ONNX files need the onnx extra, and {missing[0]} is not installed. "
            f"Run: pip install {' '.join(missing)}"
        )
