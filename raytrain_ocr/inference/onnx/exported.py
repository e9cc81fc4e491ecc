"""An exported model, on ONNX Runtime."""

import base64
import json
import os
from importlib.util import find_spec
from itertools import takewhile
from typing import Any

import numpy as np
import safetensors.torch
import torch
from numpy.typing import NDArray

from raytrain_ocr.config import ImageConfig, SvtrConfig
from raytrain_ocr.config.stored import stored_config
from raytrain_ocr.data.loading.batch import Images
from raytrain_ocr.errors import InputError
from raytrain_ocr.format_version import check_format
from raytrain_ocr.location import Location
from raytrain_ocr.models.ctc.decoding import read_logits
from raytrain_ocr.models.ctc.language_model import LanguageModel
from raytrain_ocr.models.recognizer import Prediction
from raytrain_ocr.vocab import BLANK

FORMAT_VERSION = 2
METADATA = "raytrain_ocr"
SUFFIX = ".onnx"


class Exported:
    """Reads as a `Recognizer` does, from the bytes of an ONNX file."""

    device = torch.device("cpu")
    cached_tokens = 0

    def __init__(self, content: bytes, file: Location) -> None:
        require("onnxruntime")
        import onnxruntime

        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = torch.get_num_threads()  # Which heeds OMP_NUM_THREADS.
        options.log_severity_level = 4  # Errors arrive as exceptions.
        try:
            self.session = onnxruntime.InferenceSession(content, options, ["CPUExecutionProvider"])
        except Exception as error:  # Its errors share no other base.
            raise InputError(f"ONNX Runtime cannot open {file}: {str(error).strip()}") from None
        try:
            about = json.loads(self.session.get_modelmeta().custom_metadata_map[METADATA])
            check_format(about, FORMAT_VERSION, file)
            self.config = stored_config({"model": about["model"]})
            self.vocab = self.config.model.vocabulary(about["tokens"])
            tensors = safetensors.torch.load(base64.b64decode(about["language"]))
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

    def run(self, images: Images) -> list[NDArray[Any]]:
        inputs = {name: tensor.numpy() for name, tensor in images._asdict().items()}
        return list(self.session.run(None, inputs))

    def read(self, images: Images) -> list[Prediction]:
        if isinstance(self.config.model, SvtrConfig):
            (logits,) = self.run(images)
            return read_logits(
                torch.from_numpy(logits), self.config.model, self.vocab, self.language
            )
        tokens, log_probabilities = self.run(images)
        return [
            Prediction(self.vocab.decode(takewhile(lambda index: index != BLANK, ids)), confidence)
            for ids, confidence in zip(
                tokens.tolist(), np.exp(log_probabilities).tolist(), strict=True
            )
        ]


def is_exported(place: str | os.PathLike[str]) -> bool:
    return os.fspath(place).lower().endswith(SUFFIX)


def require(*modules: str) -> None:
    """To be called before any of the extra is imported."""
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")  # Reading should not reach the network.
    if missing := [name for name in modules if not find_spec(name)]:
        raise InputError(
            f"ONNX files need the onnx extra, and {missing[0]} is not installed. "
            f"Run: pip install {' '.join(missing)}"
        )
