"""What the loop, the evaluation and the reader ask of a model."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor, nn

from raytrain_ocr.config import ImageConfig
from raytrain_ocr.data.loading.batch import Images, Labels
from raytrain_ocr.data.loading.canvas import Size
from raytrain_ocr.vocab import Vocabulary

# What an encoder makes of a batch. Every tensor has the batch as its first dimension.
Features = tuple[Tensor, ...]
# What a network gives to its text decoder, also with the batch first. For CTC, it is the logits.
Outputs = tuple[Tensor, ...]

# The endings of the names of weights that have a row for each class.
PER_CLASS = ("classifier.weight", "classifier.bias", "embedding.weight")


class Loss(NamedTuple):
    """Kept apart so that one division, after all micro-batches and ranks, is exact."""

    total: Tensor
    num_targets: Tensor  # Samples or tokens, as the model sees fit.


class Prediction(NamedTuple):
    text: str
    confidence: float  # The model's probability for the whole text.


# Turns a network's outputs into one prediction for each image. See `build_decoder`.
TextDecoder = Callable[[Outputs], list[Prediction]]


class Recognizer(nn.Module, ABC):
    cached_tokens = 0  # The most that decoding one image keeps keys and values for.

    def __init__(self, image: ImageConfig, vocab: Vocabulary) -> None:
        super().__init__()
        self.image, self.vocab = image, vocab

    @abstractmethod
    def encode(self, images: Images) -> Features: ...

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
    def too_long(self, ids: list[int], canvas: Size) -> str | None:
        """Why the model could never write this label for an image on this canvas, and the fix."""

    @abstractmethod
    def uniform_loss(self, canvas: Size) -> float:
        """The loss, per unit, of guessing uniformly: the yardstick of an explosion."""

    def forward(
        self, images: Images, labels: Labels, refine: bool = False, use_kernels: bool = False
    ) -> Loss:
        """Returns `loss` for images of (batch, height, width, channels)."""
        return self.loss(self.encode(images), labels, refine, use_kernels)

    def infer(self, images: Images) -> Outputs:
        """Returns `outputs` for images of (batch, height, width, channels)."""
        return self.outputs(self.encode(images))

    @property
    def device(self) -> torch.device:
        return next(self.parameters()).device

    def normalize(self, images: Images) -> Tensor:
        """Floats around 0, in the layout of the pixels. Padding is exactly 0."""
        pixels, mask = images.pixels.float(), images.mask()
        if self.image.normalize == "symmetric":
            return (pixels / 127.5 - 1) * mask
        values = images.extents.prod(1)[:, None, None, None] * self.image.channels
        centred = (pixels - (pixels * mask).sum((1, 2, 3), keepdim=True) / values) * mask
        # The floor keeps the grain of an empty crop from being blown up into ink.
        return centred * (centred.square().sum((1, 2, 3), keepdim=True) / values + 16).rsqrt()
