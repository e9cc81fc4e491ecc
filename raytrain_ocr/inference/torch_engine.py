"""Runs a checkpoint with PyTorch, on the CPU or on a GPU."""

from collections.abc import Iterable

import numpy as np
import torch
from numpy.typing import NDArray

from raytrain_ocr.config import CtcConfig
from raytrain_ocr.data.images import Pixels
from raytrain_ocr.data.loading.batch import Images
from raytrain_ocr.data.loading.canvas import Size
from raytrain_ocr.data.trained_on import SeenImages
from raytrain_ocr.decoding.calibration import Calibration
from raytrain_ocr.decoding.decoded import Outputs, TextDecoder
from raytrain_ocr.decoding.language_model import LanguageModel
from raytrain_ocr.errors import InputError
from raytrain_ocr.inference.engine import Engine, reader_config
from raytrain_ocr.networks.operations import predicting
from raytrain_ocr.runs.checkpoint import Checkpoint

LARGEST_CHUNK = 2048
# A GPU of 16 GiB holds 64 of the widest lines, and more lines if they are narrower.
PIXELS_PER_GIB = 64 * 32 * 1024 // 16


class TorchEngine(Engine):
    def __init__(self, saved: Checkpoint, overrides: Iterable[str] = ()) -> None:
        config = reader_config(saved.config, overrides)
        stored = LanguageModel.from_checkpoint(saved), Calibration.from_checkpoint(saved)
        super().__init__(str(saved.folder), config, saved.vocab, *stored, SeenImages.of(saved))
        self.stored_config = saved.config
        self.model = saved.network(config.model).place(choose_device(config.cluster.device))
        self._device = self.model.device
        self.on_gpu = self._device.type == "cuda"
        self.decodes_on_host = isinstance(config.model, CtcConfig)
        # A chunk can fill a batch of each bucket.
        self.chunk_size = min(sum(map(self.batch_size, config.model.image.sizes)), LARGEST_CHUNK)

    def batch_size(self, canvas: Size) -> int:
        return self.model.batch_size(canvas, int(self.gpu_share * batch_pixels(self._device)))

    def infer(self, pixels: Pixels, extents: NDArray[np.int64], alone: bool = False) -> Outputs:
        images = Images(torch.from_numpy(pixels), torch.from_numpy(extents)).to(self._device)
        with predicting(self._device):
            return self.model.infer(images)

    def build_decoder(self, language: LanguageModel) -> TextDecoder:
        return self.model.build_decoder(language)


def choose_device(setting: str) -> torch.device:
    """Returns the device of this machine that `cluster.device` stands for."""
    if setting == "gpu" and not torch.cuda.is_available():
        raise InputError("cluster.device is gpu, but PyTorch finds no GPU on this machine.")
    on_gpu = setting != "cpu" and torch.cuda.is_available()
    return torch.device("cuda", torch.cuda.current_device()) if on_gpu else torch.device("cpu")


def batch_pixels(device: torch.device) -> int:
    """Returns how many pixels a prediction batch may hold. A CPU gets 0: the smallest batch."""
    if device.type != "cuda":
        return 0
    return int(PIXELS_PER_GIB * torch.cuda.get_device_properties(device).total_memory / 2**30)
