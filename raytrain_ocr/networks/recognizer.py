"""What training, evaluation, prediction and export expect of a model that reads text."""

import math
from abc import abstractmethod
from collections.abc import Callable
from typing import Any

from torch import Tensor

from raytrain_ocr.config import RecognizerConfig
from raytrain_ocr.data.loading.batch import Images, Labels
from raytrain_ocr.data.loading.canvas import Size
from raytrain_ocr.decoding.decoded import Outputs, TextDecoder
from raytrain_ocr.decoding.language_model import LanguageModel
from raytrain_ocr.errors import InputError
from raytrain_ocr.networks.network import Loss, Network
from raytrain_ocr.text.vocab import Vocabulary

# The encoder's output for a batch. Every tensor has the batch as its first dimension.
Features = tuple[Tensor, ...]

# A weight whose name has one of these endings has one row for each class.
PER_CLASS = ("classifier.weight", "classifier.bias", "embedding.weight")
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

    cached_tokens = 0  # The most tokens in the key-value cache while one image is decoded.

    def __init__(self, config: RecognizerConfig, vocab: Vocabulary) -> None:
        super().__init__(config.image)
        self.config, self.vocab = config, vocab

    @abstractmethod
    def encode(self, images: Images) -> Features:
        """Returns the features of images of (batch, height, width, channels)."""

    @abstractmethod
    def loss(
        self, features: Features, labels: Labels, refine: bool = False, use_kernels: bool = False
    ) -> Loss:
        """Returns the loss of a batch.

        Args:
            features: What `encode` returned.
            labels: The target of each image.
            refine: Whether to use the loss of the last stage of training (`train.refine`).
            use_kernels: Whether CTC uses the Triton kernels. Ask `kernel_error` first.
        """

    @abstractmethod
    def outputs(self, features: Features) -> Outputs:
        """Returns what this model's text decoder takes."""

    @abstractmethod
    def build_decoder(self, language: LanguageModel | None = None) -> TextDecoder:
        """Returns what turns `outputs` into text. Only CTC uses the n-grams and the lexicon."""

    @abstractmethod
    def too_long(self, ids: list[int], canvas: Size) -> str | None:
        """Returns why this label is too long for this canvas, and the fix. None if it fits."""

    def loss_of_outputs(self, outputs: Outputs, labels: Labels) -> Loss:
        """Returns `loss` from the result of `infer`, which by default is the features."""
        return self.loss(outputs, labels)

    def forward(
        self, images: Images, labels: Labels, refine: bool = False, use_kernels: bool = False
    ) -> Loss:
        """Returns `loss` for images of (batch, height, width, channels)."""
        return self.loss(self.encode(images), labels, refine, use_kernels)

    def infer(self, images: Images) -> Outputs:
        """Returns `outputs` for images of (batch, height, width, channels)."""
        return self.outputs(self.encode(images))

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
