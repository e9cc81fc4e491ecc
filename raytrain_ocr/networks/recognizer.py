"""What training, evaluation, prediction and export expect of a model that reads text."""

import math
from abc import abstractmethod
from collections.abc import Callable, Mapping
from typing import Any

from torch import Tensor

from raytrain_ocr.config import RecognizerConfig
from raytrain_ocr.data.loading.batch import Images, Labels
from raytrain_ocr.data.loading.canvas import Size
from raytrain_ocr.decoding.decoded import Outputs, TextDecoder
from raytrain_ocr.decoding.language_model import LanguageModel
from raytrain_ocr.errors import InputError
from raytrain_ocr.networks.network import Loss, Network
from raytrain_ocr.networks.plugin_faults import plugin_error, try_out
from raytrain_ocr.text.vocab import Vocabulary

# The encoder's output for a batch. Every tensor has the batch as its first dimension.
Features = tuple[Tensor, ...]

PIXELS_PER_CACHED_TOKEN = 32  # A cached token takes about the memory of this many pixels.


def over_token_limit(ids: list[int], limit: int) -> str | None:
    """Is `Recognizer.too_long` for a model that generates up to `model.max_tokens` tokens."""
    if len(ids) <= limit:
        return None
    return f"it has {len(ids)} tokens; raise model.max_tokens from {limit}"


class Recognizer(Network):
    """A network that turns images into text.

    Training calls `forward`. Prediction calls `infer`, and passes the result to `.build_decoder()`.
    """

    is_proven = False  # Whether tests cover it, so that a run need not try it out first.
    cached_tokens = 0  # The most tokens in the key-value cache while one image is decoded.
    # On a GPU, labels are padded to a multiple of this, since each length needs a CUDA graph.
    label_multiple = 32

    def __init__(self, config: RecognizerConfig, vocab: Vocabulary) -> None:
        super().__init__(config.image)
        self.config, self.vocab = config, vocab

    @abstractmethod
    def encode(self, images: Images) -> Features:
        """Returns the features of images of (batch, height, width, channels)."""

    @abstractmethod
    def loss(self, features: Features, labels: Labels) -> Loss:
        """Returns the sum of each sample's loss times its weight, and the number of targets."""

    @abstractmethod
    def build_decoder(self, language: LanguageModel | None = None) -> TextDecoder:
        """Returns what turns `outputs` into text. Only CTC uses the n-grams and the lexicon."""

    @abstractmethod
    def too_long(self, ids: list[int], canvas: Size) -> str | None:
        """Returns why this label is too long for this canvas, and the fix. None if it fits."""

    def outputs(self, features: Features) -> Outputs:
        """Returns what this model's text decoder takes."""
        return features

    def loss_of_outputs(self, outputs: Outputs, labels: Labels) -> Loss:
        """Returns `loss` from the result of `infer`, which by default is the features."""
        return self.loss(outputs, labels)

    def uniform_loss(self, canvas: Size) -> float:
        return math.log(self.vocab.classes)

    def forward(self, images: Images, labels: Labels) -> Loss:
        """Returns `loss` for images of (batch, height, width, channels)."""
        return self.loss(self.encode(images), labels)

    def infer(self, images: Images) -> Outputs:
        """Returns `outputs` for images of (batch, height, width, channels)."""
        return self.outputs(self.encode(images))

    def check_trainable(self) -> None:
        """Raises InputError if the network breaks a rule of this interface."""
        if not self.is_proven:
            try_out(self)

    def fault_in(self, features: Features, canvas: Size) -> str | None:
        """For `check_trainable`: says what is wrong with the result of `encode`, if anything."""
        return None

    def load_state_dict(self, state_dict: Mapping[str, Any], *args: Any, **kwargs: Any) -> Any:
        try:
            return super().load_state_dict(state_dict, *args, **kwargs)
        except RuntimeError as error:
            if not self.config.plugin:
                raise
            detail = str(error).splitlines()[-1].strip(" \t.")[:200]
            problem = f"does not fit its stored weights ({detail}). Use the code that trained them"
            raise plugin_error(self.config, problem) from None

    def batch_limits(self, canvas: Size) -> tuple[int, int]:
        """Returns the size of a prediction batch on a CPU, and the largest on a GPU."""
        return 64, 1024

    def batch_size(self, canvas: Size, pixels: int) -> int:
        """Returns how many images of this canvas go in a batch of at most `pixels` pixels."""
        per_image = math.prod(canvas) + PIXELS_PER_CACHED_TOKEN * self.cached_tokens
        smallest, largest = self.batch_limits(canvas)
        return max(min(pixels // per_image, largest), smallest)

    def replayed_decoding(self, images: Images) -> Callable[[bool], object] | None:
        """For `doctor`: a function that decodes with or without CUDA graphs, if it uses them."""
        return None

    def onnx_graph(self) -> Any:
        """Returns the `onnx.ModelProto` that `inference/exported_engine.py` describes."""
        raise InputError(f"A {self.config.name} model cannot be exported. Use its checkpoint.")

    def export_difference(self, images: Images, exported: list[Tensor]) -> float:
        """Returns how far the outputs of `onnx_graph` for these images are from its own.

        It compares numbers and not texts, since rounding can change a text where two tokens tie.
        """
        raise NotImplementedError("A family with `onnx_graph` needs `export_difference` too.")
