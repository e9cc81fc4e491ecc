"""What the training step expects of any model, whatever it predicts."""

from abc import ABC, abstractmethod
from contextlib import AbstractContextManager, nullcontext
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor, nn

from raytrain_ocr.config import ImageConfig
from raytrain_ocr.data.loading.batch import Images
from raytrain_ocr.data.loading.canvas import Size

# A weight whose name has one of these endings has one row for each class.
PER_CLASS = ("classifier.weight", "classifier.bias", "embedding.weight")


class Loss(NamedTuple):
    """A summed loss and the count to divide it by, both scalars.

    They are kept apart so that one division, after all micro-batches and ranks, gives the exact
    mean.
    """

    total: Tensor
    num_targets: Tensor  # The number of samples for CTC, and of tokens for a decoder.


class Network(nn.Module, ABC):
    """The step, its optimizer and its fast paths need nothing else of a model."""

    config: Any  # Each subclass keeps the config section that it was built from.
    is_capturable = True  # Whether a CUDA graph can capture `forward`.
    # The step sets these two, as it sets `training`.
    use_kernels = False  # Whether the Triton kernels of CTC have passed their check.
    refines = False  # Whether the run is in the last stage that `train.refine` asks for.

    def __init__(self, image: ImageConfig) -> None:
        super().__init__()
        self.image = image

    @abstractmethod
    def forward(self, images: Images, targets: Any) -> Loss:
        """Returns the loss of a batch.

        `targets` is a named tuple of tensors, each with the batch first. Its `weights`, (batch,),
        are 0 for a sample that only fills the batch, and must multiply each sample's loss.

        This must not read a value on the host, unless `is_capturable` is False.
        """

    @abstractmethod
    def uniform_loss(self, canvas: Size) -> float:
        """Returns the loss per target of a uniform guess. Divergence is measured against it."""

    def sharing_weights(self) -> AbstractContextManager[None]:
        """Lets the forward passes in a block share what they derive from the weights.

        Enter it inside autocast. The block may not change the weights, and is followed by one
        backward pass at most.
        """
        return nullcontext()

    @property
    def trainable(self) -> list[nn.Parameter]:
        return [parameter for parameter in self.parameters() if parameter.requires_grad]

    @property
    def device(self) -> torch.device:
        return next(self.parameters()).device

    def place(self, device: torch.device) -> Self:
        """Moves the weights to the device, in the layout of the images."""
        return self.to(device, memory_format=torch.channels_last)  # type: ignore[call-overload]

    def blank_images(self, count: int, canvas: Size) -> Images:
        pixels = torch.zeros(count, *canvas, self.image.channels, dtype=torch.uint8)
        return Images(pixels, torch.tensor([canvas] * count)).to(self.device)

    def normalize(self, images: Images) -> Tensor:
        """Returns floats centred on 0, (batch, height, width, channels). Padding is exactly 0."""
        pixels, mask = images.pixels.float(), images.mask()
        if self.image.normalize == "symmetric":
            return (pixels / 127.5 - 1) * mask
        values = images.extents.prod(1)[:, None, None, None] * self.image.channels
        centred = (pixels - (pixels * mask).sum((1, 2, 3), keepdim=True) / values) * mask
        # Adding 16 to the variance keeps the noise of an empty crop from looking like ink.
        return centred * (centred.square().sum((1, 2, 3), keepdim=True) / values + 16).rsqrt()
