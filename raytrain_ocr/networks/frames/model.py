"""A plugin's network, which turns images into frames, with a classifier and the CTC loss."""

import copy
import pickle
import random
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from raytrain_ocr.data.loading.batch import Images
from raytrain_ocr.data.loading.canvas import Size
from raytrain_ocr.errors import InputError
from raytrain_ocr.networks.ctc.recognizer import CtcRecognizer
from raytrain_ocr.networks.frames.registering import FramesConfig
from raytrain_ocr.networks.recognizer import Features
from raytrain_ocr.plugins.importing import blame
from raytrain_ocr.text.vocab import Vocabulary


def _host_random_state() -> bytes:
    return pickle.dumps((random.getstate(), np.random.get_state()))


class FramesRecognizer(CtcRecognizer):
    """It runs the network on each canvas, to find the number of frames and their size."""

    def __init__(self, config: FramesConfig, vocab: Vocabulary) -> None:
        super().__init__(config, vocab)
        with self.blaming("cannot be built"):
            self.encoder = config.build_encoder()
        if not isinstance(self.encoder, nn.Module):
            raise self._error(f"must be an nn.Module, not {type(self.encoder).__name__}")
        with torch.no_grad():
            self.encoder.eval()
            shapes = {size: self._probe(self.encoder, size).shape for size in config.image.sizes}
            self.encoder.train()
        if len(dims := {shape[2] for shape in shapes.values()}) > 1:
            raise self._error(
                "must return (batch, frames, dim) with one dim for all of model.image.sizes, and "
                f"its last axis has {', '.join(map(str, sorted(dims)))}"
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

    def check_trainable(self) -> None:
        """Muon and DDP need a gradient for every parameter. It also sets `is_capturable`."""
        with self.blaming("cannot be copied"):
            trial = copy.deepcopy(self.encoder).train().to(memory_format=torch.channels_last)
        before = _host_random_state()
        frames = self._probe(trial, min(self.image.sizes, key=lambda size: size[0] * size[1]))
        # A CUDA graph would replay one draw for ever, and its own check could miss that.
        self.is_capturable = _host_random_state() == before
        if frames.requires_grad:
            with self.blaming("fails in its backward pass"):
                frames.sum().backward()
        if unused := [n for n, p in trial.named_parameters() if p.requires_grad and p.grad is None]:
            raise self._error(
                f"gives no gradient to {', '.join(unused[:5])}. Use such a parameter in `forward`, "
                "remove it, or set its requires_grad to False"
            )

    def onnx_graph(self) -> Any:
        from raytrain_ocr.networks.ctc.graph import logits_graph

        # The example is narrow, because the tracer goes through a recurrent layer frame by frame.
        narrow = max(min(width for _, width in self.image.sizes), 64)
        sizes = [(height, min(width, narrow)) for height, width in self.image.sizes]
        with self.blaming("cannot be traced by torch.onnx.export"):
            try:
                return logits_graph(self, self.image.model_copy(update={"sizes": sizes}))
            except torch.onnx.OnnxExporterError as error:  # Its own message is only advice.
                raise error.__cause__ or error from None

    def load_state_dict(self, state_dict: Mapping[str, Any], *args: Any, **kwargs: Any) -> Any:
        try:
            return super().load_state_dict(state_dict, *args, **kwargs)
        except RuntimeError as error:
            detail = str(error).splitlines()[-1].strip(" \t.")[:200]
            raise self._error(
                f"does not fit its stored weights ({detail}). Use the version that trained them"
            ) from None

    def _probe(self, network: nn.Module, canvas: Size) -> Tensor:
        # The batch size is unusual, so that no other axis is taken for it.
        images = torch.zeros(3, *canvas, self.image.channels).permute(0, 3, 1, 2)
        with self.blaming(f"fails on images of {(*images.shape,)}"):
            frames = network(images)
        if not (isinstance(frames, Tensor) and frames.ndim == 3 and len(frames) == len(images)):
            found = (*frames.shape,) if isinstance(frames, Tensor) else type(frames).__name__
            raise self._error(
                f"must return a tensor of (batch, frames, dim). For images of {(*images.shape,)}, "
                f"it returns {found}"
            )
        return frames

    @contextmanager
    def blaming(self, problem: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            raise self._error(f"{problem}: {blame(self.config.plugin, error)}") from error

    def _error(self, problem: str) -> InputError:
        name, plugin = self.config.name, self.config.plugin
        return InputError(f"The model {name!r} of the plugin {plugin} {problem}.")
