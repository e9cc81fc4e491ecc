"""Size buckets. An image's bucket depends on its own size alone."""

import cv2
import numpy as np
from numpy.typing import ArrayLike, NDArray

from raytrain_ocr.config import ImageConfig
from raytrain_ocr.data.images import Pixels

Size = tuple[int, int]


def buckets_of(heights: ArrayLike, widths: ArrayLike, image: ImageConfig) -> NDArray[np.int16]:
    """Each image's index in `image.sizes`."""
    height = np.maximum(np.asarray(heights), 1) * image.scale
    width = np.maximum(np.asarray(widths), 1) * image.scale * image.widen
    best, lowest = np.zeros(height.shape, np.int16), np.full(height.shape, np.inf)
    for index, (canvas_height, canvas_width) in enumerate(image.sizes):
        spare_width = np.log(canvas_width / canvas_height * height / width)
        if image.fit == "stretch":
            cost = np.abs(spare_width)
        elif image.fit == "pad":  # Any amount of padding is better than squeezing.
            cost = np.where(spare_width > -1e-9, spare_width, 1e3 - spare_width)
        else:  # The least shrinking, and then the least area.
            shrink = np.maximum(np.maximum(height / canvas_height, width / canvas_width), 1)
            cost = np.log(shrink) * 1e12 + canvas_height * canvas_width
        best[cost < lowest] = index
        lowest = np.minimum(cost, lowest)
    return best


def place(pixels: Pixels, canvas: Size, image: ImageConfig) -> tuple[Pixels, Size]:
    """The image in the top left of the canvas, and the height and width that it covers."""
    height, width = extent = _extent(pixels.shape[0], pixels.shape[1] * image.widen, canvas, image)
    # Linear sampling skips pixels, and so thin strokes, when it shrinks by more than half.
    shrinks = height * 2 <= pixels.shape[0] or width * 2 <= pixels.shape[1]
    method = cv2.INTER_AREA if shrinks else cv2.INTER_LINEAR
    resized = cv2.resize(pixels, (width, height), interpolation=method)
    placed = np.zeros((*canvas, image.channels), np.uint8)
    placed[:height, :width] = resized.reshape(height, width, image.channels)
    return placed, extent


def _extent(height: float, width: float, canvas: Size, image: ImageConfig) -> Size:
    if image.fit == "stretch":
        return canvas
    if image.fit == "pad":
        return canvas[0], min(int(np.ceil(canvas[0] * width / height)), canvas[1])
    scale = min(image.scale, canvas[0] / height, canvas[1] / width)
    return max(round(height * scale), 1), max(round(width * scale), 1)
