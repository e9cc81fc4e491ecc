"""Compares an exported graph with the checkpoint that it came from."""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch

from raytrain_ocr.config import ImageConfig
from raytrain_ocr.data.loading.batch import Images
from raytrain_ocr.errors import RunError
from raytrain_ocr.inference.exported_engine import ExportedEngine
from raytrain_ocr.networks.recognizer import Recognizer

# The largest allowed difference: in a frame's probabilities, or in a text's mean log-probability.
TOLERANCE = 2e-3
CHECKED_SIZES = 6


def check_network(model: Recognizer, exported: ExportedEngine) -> dict[str, Any]:
    """Returns the `checked_shapes` and the `largest_difference`, or raises RunError."""
    probes = list(_probe_images(model.image))
    largest = float(np.max([difference(model, exported, images) for images in probes]))
    if not largest <= TOLERANCE:
        raise RunError(
            f"The exported model differs from the checkpoint by {largest:.2g}, and {TOLERANCE} "
            f"is allowed, so {exported.name} was not written."
        )
    shapes = [list(images.pixels.shape[:3]) for images in probes]
    return {"checked_shapes": shapes, "largest_difference": largest}


@torch.no_grad()
def difference(model: Recognizer, exported: ExportedEngine, images: Images) -> float:
    """Returns the largest difference between the model and its export on these images."""
    outputs = exported.infer(*as_arrays(images))
    return model.export_difference(images, list(map(torch.from_numpy, outputs)))


def as_arrays(images: Images) -> tuple[np.ndarray, np.ndarray]:
    return images.pixels.numpy(), images.extents.numpy()


def _probe_images(image: ImageConfig) -> Iterator[Images]:
    """Yields batches of coarse noise, from the smallest canvas to the largest.

    The batches alternate between one image, and three images of which two have padding.
    """
    sizes, rng = sorted(image.sizes, key=math.prod), np.random.default_rng(0)
    for number, index in enumerate(np.linspace(0, len(sizes) - 1, CHECKED_SIZES).round()):
        (height, width), batch = sizes[int(index)], 3 if number % 2 else 1
        noise = rng.integers(0, 256, (batch, height, width, image.channels), np.uint8)
        pixels = noise.repeat(3, 1).repeat(3, 2)[:, :height, :width].copy()
        extents = [(height, width), (height, width // 2), (height // 2, width - 1)][:batch]
        yield Images(torch.from_numpy(pixels), torch.tensor(extents))
