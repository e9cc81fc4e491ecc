"""Chooses an image's size bucket, and resizes the image onto that bucket's canvas.

A bucket is one of `model.image.sizes`. It depends only on the image's own size, never on the rest
of the batch. Compare multi-size resizing in SVTRv2: https://arxiv.org/abs/2411.15858
"""

from collections.abc import Callable

import cv2
import numpy as np
from numpy.typing import ArrayLike, NDArray
from PIL import Image

from raytrain_ocr.config import ImageConfig
from raytrain_ocr.data.images import Pixels, should_rotate

Size = tuple[int, int]  # (height, width)
# Takes a label's class ids and its image's canvas. Returns why the label is too long for the model
# on that canvas, or None if it fits.
LengthCheck = Callable[[list[int], Size], str | None]

_BLOCK = 2**14  # The images whose costs are in memory at once.


def upright(heights: ArrayLike, widths: ArrayLike, image: ImageConfig) -> tuple[NDArray, NDArray]:
    """Returns the heights and the widths of images once the tall ones have been rotated."""
    heights, widths = np.asarray(heights), np.asarray(widths)
    if not image.rotation_ratio:
        return heights, widths
    rotated = should_rotate(heights, widths, image.rotation_ratio)
    return np.where(rotated, widths, heights), np.where(rotated, heights, widths)


def squeeze(heights: ArrayLike, widths: ArrayLike, image: ImageConfig) -> NDArray[np.float64]:
    """Returns how many times too wide each image is for the widest canvas."""
    heights, widths = upright(heights, widths, image)
    if image.fit == "keep":  # It does not enlarge a small image to the canvas's height.
        heights = np.maximum(heights, min(h for h, _ in image.sizes) / image.scale)
    widest = max(w / h for h, w in image.sizes)
    return np.asarray(widths * image.widen / np.maximum(heights, 1) / widest)


def assign_buckets(heights: ArrayLike, widths: ArrayLike, image: ImageConfig) -> NDArray[np.int16]:
    """Returns each image's index in `image.sizes`. All arrays have the shape (images,)."""
    heights, widths = upright(heights, widths, image)
    height = np.maximum(heights, 1) * image.scale
    width = np.maximum(widths, 1) * image.scale * image.widen
    canvases = np.array(image.sizes).T
    blocks = (slice(start, start + _BLOCK) for start in range(0, max(len(height), 1), _BLOCK))
    costs = (_costs(height[b, None], width[b, None], canvases, image.fit) for b in blocks)
    return np.concatenate([cost.argmin(1).astype(np.int16) for cost in costs])


def _costs(height: NDArray, width: NDArray, canvases: NDArray, fit: str) -> NDArray:
    """Returns how badly images, (images, 1), fit canvases, (2, count), as (images, count)."""
    canvas_height, canvas_width = canvases
    spare_width = np.log(canvas_width / canvas_height * height / width)
    if fit == "stretch":
        return np.abs(spare_width)
    if fit == "round":
        return np.abs(np.round(width / height) - np.round(canvas_width / canvas_height))
    if fit == "pad":  # Any amount of padding is better than squeezing.
        return np.where(spare_width > -1e-9, spare_width, 1e3 - spare_width)
    # For "keep", the least shrinking wins, and the smaller canvas breaks a tie.
    shrink = np.maximum(np.maximum(height / canvas_height, width / canvas_width), 1)
    return np.log(shrink) * 1e12 + canvas_height * canvas_width


def place(pixels: Pixels, canvas: Size, image: ImageConfig) -> tuple[Pixels, Size]:
    """Rotates and resizes an image, and puts it in the top left corner of a canvas.

    Args:
        pixels: (height, width, channels)
        canvas: The height and width of the image's bucket.
        image: The `model.image` section of the config.

    Returns:
        The pixels, padded with 0 to (canvas height, canvas width, channels), and the extent, which
        is the height and width that are not padding.
    """
    if should_rotate(pixels.shape[0], pixels.shape[1], image.rotation_ratio):
        pixels = np.rot90(pixels)
    resized = image.own_resizing(pixels)
    if resized is None:
        height, width = extent_on(pixels.shape[0], pixels.shape[1] * image.widen, canvas, image)
        resized = _resize(pixels, height, width, image.resample).reshape(height, width, -1)
    height, width, _ = resized.shape
    placed = np.zeros((*canvas, image.channels), np.uint8)
    placed[:height, :width] = resized
    return placed, (height, width)


def _resize(pixels: Pixels, height: int, width: int, resample: str) -> Pixels:
    if resample in ("bilinear", "bicubic"):  # Some models were trained with Pillow's filters.
        plain = Image.fromarray(pixels[..., 0] if pixels.shape[2] == 1 else pixels)
        return np.asarray(plain.resize((width, height), Image.Resampling[resample.upper()]))
    # Linear sampling skips pixels when it shrinks by more than half, which loses thin strokes.
    skips_pixels = height * 2 <= pixels.shape[0] or width * 2 <= pixels.shape[1]
    method = cv2.INTER_AREA if skips_pixels and resample == "auto" else cv2.INTER_LINEAR
    return np.asarray(cv2.resize(pixels, (width, height), interpolation=method))


def extent_on(height: float, width: float, canvas: Size, image: ImageConfig) -> Size:
    """Returns the size to which an image is resized on this canvas."""
    if image.fit in ("stretch", "round"):
        return canvas
    if image.fit == "pad":
        return canvas[0], min(int(np.ceil(canvas[0] * (width / height))), canvas[1])
    scale = min(image.scale, canvas[0] / height, canvas[1] / width)
    return max(round(height * scale), 1), max(round(width * scale), 1)
