"""Compares an exported graph with the checkpoint that it came from."""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F

from raytrain_ocr.config import ImageConfig
from raytrain_ocr.data.loading.batch import Images
from raytrain_ocr.errors import RunError
from raytrain_ocr.inference.onnx.exported import ExportedEngine
from raytrain_ocr.models.ctc.recognizer import CtcRecognizer
from raytrain_ocr.models.vit.model import Vit
from raytrain_ocr.vocab import BLANK

# The largest allowed difference: in a frame's probabilities, or in a ViT's mean log-probability.
TOLERANCE = 2e-3
CHECKED_SIZES = 6


def check_network(model: CtcRecognizer | Vit, exported: ExportedEngine) -> dict[str, Any]:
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
def difference(model: CtcRecognizer | Vit, exported: ExportedEngine, images: Images) -> float:
    """Returns the largest difference between the model and its export on these images.

    It compares numbers and not texts, because rounding can change a text wherever two tokens tie.
    """
    features = model.encode(images)
    outputs = [torch.from_numpy(o) for o in exported.infer(*as_arrays(images))]
    if isinstance(model, CtcRecognizer):
        expected, (actual,) = model.classifier(features[0]), outputs
        if expected.shape != actual.shape:
            return math.inf
        return (expected.softmax(2) - actual.softmax(2)).abs().max().item()
    tokens, actual, _ = outputs
    before = F.pad(tokens, (1, 0), value=BLANK)[:, :-1]
    losses = F.cross_entropy(model.decoder(before, *features).mT, tokens, reduction="none")
    in_text = (before == BLANK).cumsum(1) == 1  # True up to and including the end token.
    return (((losses * in_text).sum(1) + actual).abs() / in_text.sum(1)).max().item()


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
