"""A plugin's network, which turns images into frames, with a classifier and the CTC loss."""

import torch
from torch import Tensor, nn

from raytrain_ocr.data.loading.batch import Images
from raytrain_ocr.data.loading.canvas import Size
from raytrain_ocr.networks.ctc.recognizer import CtcRecognizer
from raytrain_ocr.networks.frames.registering import FramesConfig
from raytrain_ocr.networks.plugin_faults import blaming, plugin_error
from raytrain_ocr.networks.recognizer import Features
from raytrain_ocr.text.vocab import Vocabulary


class FramesRecognizer(CtcRecognizer):
    """It runs the network on each canvas, to find the number of frames and their size."""

    def __init__(self, config: FramesConfig, vocab: Vocabulary) -> None:
        super().__init__(config, vocab)
        with blaming(config, "cannot be built"):
            self.encoder = config.build_encoder()
        if not isinstance(self.encoder, nn.Module):
            raise plugin_error(config, f"must be an nn.Module, not {type(self.encoder).__name__}")
        self.encoder.eval()
        shapes = {size: self._probe(size).shape for size in config.image.sizes}
        self.encoder.train()
        if len(dims := {shape[2] for shape in shapes.values()}) > 1:
            raise plugin_error(
                config,
                "must return (batch, frames, dim) with one dim for all of model.image.sizes, and "
                f"its last axis has {', '.join(map(str, sorted(dims)))}",
            )
        # If a width comes with several heights, the fewest frames count.
        ranked = sorted(shapes.items(), key=lambda entry: -entry[1][1])
        self._frames = {width: shape[1] for (_, width), shape in ranked}
        self.classifier = nn.Linear(dims.pop(), vocab.classes)

    def encode(self, images: Images) -> Features:
        """Returns the frames, (batch, frames, dim)."""
        return (self.encoder(self.normalize(images).permute(0, 3, 1, 2)).contiguous(),)

    def frames(self, width: int) -> int:
        return self._frames[width]

    def _probe(self, canvas: Size) -> Tensor:
        # The batch size is unusual, so that no other axis is taken for it.
        images = torch.zeros(3, *canvas, self.image.channels).permute(0, 3, 1, 2)
        with blaming(self.config, f"fails on images of {(*images.shape,)}"), torch.no_grad():
            frames = self.encoder(images)
        if not (isinstance(frames, Tensor) and frames.ndim == 3 and len(frames) == len(images)):
            found = (*frames.shape,) if isinstance(frames, Tensor) else type(frames).__name__
            raise plugin_error(
                self.config,
                f"must return a tensor of (batch, frames, dim). For images of {(*images.shape,)}, "
                f"it returns {found}",
            )
        return frames
