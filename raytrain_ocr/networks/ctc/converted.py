"""A CTC model that was converted from an ONNX file, and so can predict without PyTorch."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple, Self

import numpy as np

from raytrain_ocr.errors import InputError
from raytrain_ocr.networks.refusal import running
from raytrain_ocr.runs.checkpoint import Checkpoint

TOLERANCE = 2e-3  # The largest allowed difference from ONNX Runtime in a frame's probabilities.


class Probe(NamedTuple):
    pixels: np.ndarray  # (batch, height, width, 3)
    probabilities: np.ndarray  # What the user's file gives for them, (batch, frames, classes).


@dataclass(frozen=True)
class Converted(Checkpoint, ABC):
    """A checkpoint in memory. Whatever runs it must first pass `check`."""

    probes: tuple[Probe, ...] = field(default=(), repr=False, compare=False)

    @abstractmethod
    def probabilities_graph(self) -> bytes:
        """Returns ONNX from `pixels` and `extents` to each frame's probabilities."""

    def check(self, predict: Callable[[np.ndarray, np.ndarray], np.ndarray]) -> None:
        """Raises InputError unless `predict(pixels, extents)` gives the file's probabilities."""
        for pixels, expected in self.probes:
            extents = np.array([pixels.shape[1:3]] * len(pixels), np.int64)
            with running(self.folder):
                difference = np.abs(predict(pixels, extents) - expected).max()
            if not difference <= TOLERANCE:
                raise InputError(
                    f"{self.folder} is not supported: once converted, its outputs differ from ONNX "
                    f"Runtime's by {difference:.2g}."
                )

    def checked_in_pytorch(self) -> Self:
        import torch

        from raytrain_ocr.data.loading.batch import Images

        with running(self.folder):
            model = self.network()

        @torch.no_grad()
        def predict(pixels: np.ndarray, extents: np.ndarray) -> np.ndarray:
            (logits,) = model.infer(Images(torch.tensor(pixels), torch.tensor(extents)))
            return logits.softmax(2).numpy()

        self.check(predict)
        return self
