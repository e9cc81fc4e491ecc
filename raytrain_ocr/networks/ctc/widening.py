"""Widens the images when the labels have more characters than CTC has frames for them.

An outline with much room above and below the writing, as handwriting needs, makes the letters
narrow once the line is scaled to the model's height.
"""

import math

import numpy as np
from numpy.typing import NDArray

from raytrain_ocr.config import ImageConfig
from raytrain_ocr.data.loading.canvas import assign_buckets, extent_on, upright
from raytrain_ocr.data.storage.dataset import Rows, Split
from raytrain_ocr.networks.ctc.loss import frames_needed
from raytrain_ocr.networks.ctc.recognizer import CtcRecognizer
from raytrain_ocr.networks.recognizer import Recognizer

FACTORS = (1.0, 1.25, 1.5, 2.0, 2.5, 3.0, 4.0)
LINES_SAMPLED = 5000


def widened(model: Recognizer, split: Split) -> ImageConfig:
    """Returns the model's `image`, with `widen` raised if the lines need that.

    A few labels that are too long are more likely wrong, and must not slow down all other lines.
    """
    if not isinstance(model, CtcRecognizer):
        return model.image
    dataset, rows = split
    heights, widths = upright(dataset.column("height"), dataset.column("width"), model.image)
    rows = rows[(dataset.readable & dataset.own() & (widths >= heights))[rows]]
    rows = np.random.default_rng(0).permutation(rows)[:LINES_SAMPLED]
    labels = (model.vocab.targets(dataset.value("label", row)) for row in rows.tolist())
    needed, sizes = np.array(list(map(frames_needed, labels))), (heights[rows], widths[rows])
    few = min(math.ceil(len(rows) / 100), len(rows) // 20)

    images = [model.image.model_copy(update={"widen": model.image.widen * f}) for f in FACTORS]
    if (needed > _frames(model, images[0], *sizes)[0]).sum() <= few:
        return model.image
    # Frames of padding let a label pass, but its letters cannot be learned there.
    crowded = [(needed > _frames(model, image, *sizes)[1]).sum() for image in images]
    return next(i for i, count in zip(images, crowded, strict=True) if count <= min(crowded) + few)


def _frames(
    model: CtcRecognizer, image: ImageConfig, heights: Rows, widths: Rows
) -> tuple[NDArray, NDArray]:
    """Returns the frames of each image's canvas, and those that are not padding."""
    buckets = assign_buckets(heights, widths, image)
    frames = np.array([model.frames(width) for _, width in image.sizes])[buckets]
    filled = [
        extent_on(height, width * image.widen, image.sizes[b], image)[1] / image.sizes[b][1]
        for height, width, b in zip(*(a.tolist() for a in (heights, widths, buckets)), strict=True)
    ]
    return frames, frames * filled
