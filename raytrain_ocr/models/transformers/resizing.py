"""Resizes an image as a model's own processor does. It runs where there is no PyTorch."""

import cv2
import numpy as np
from PIL import Image

from raytrain_ocr.data.images import Pixels
from raytrain_ocr.data.loading.canvas import Size
from raytrain_ocr.models.transformers.family import Processor

# A processor enlarges an image before it shrinks or crops it, so a thin strip would fill the
# memory. One that would pass this size is enlarged only that far.
MAX_ENLARGED_PIXELS = 2**26


def resize(pixels: Pixels, processor: Processor, canvas: Size, resample: str) -> Pixels:
    """Takes RGB pixels, and returns RGB pixels that fit the canvas."""
    method = Image.Resampling.BICUBIC if resample == "bicubic" else Image.Resampling.BILINEAR
    if processor.grey:
        pixels = np.asarray(Image.fromarray(pixels).convert("L"))
    by_kind = {"crop": _crop, "donut": _thumbnail, "nougat": _thumbnail, "texteller": _trim}
    return np.asarray(by_kind[processor.kind](pixels, processor, canvas, method).convert("RGB"))


def _crop(pixels: Pixels, processor: Processor, canvas: Size, method: int) -> Image.Image:
    """Resizes the image, and keeps its middle."""
    image, size = Image.fromarray(pixels), processor.before_crop or canvas
    if isinstance(size, int):
        image = _with_shortest_side(image, size, method)
    else:
        image = image.resize(size[::-1], method)
    top, left = (image.height - canvas[0]) // 2, (image.width - canvas[1]) // 2
    return image.crop((left, top, left + canvas[1], top + canvas[0]))


def _thumbnail(pixels: Pixels, processor: Processor, canvas: Size, method: int) -> Image.Image:
    """Keeps the aspect ratio, in two steps. The network centres the result on black."""
    image = Image.fromarray(pixels)
    if processor.crop_margin:
        grey = np.asarray(image.convert("L"))
        shades = (grey - grey.min()) / max(np.ptp(grey), 1) * 255
        image = image.crop(Image.fromarray(shades < 200).getbbox())
    if processor.align_long_axis and (canvas[0] - canvas[1]) * (image.height - image.width) < 0:
        image = image.transpose(Image.Transpose.ROTATE_270)
    image = _with_shortest_side(image, min(canvas), method)
    height, width = min(image.height, canvas[0]), min(image.width, canvas[1])
    if image.height > image.width:
        width = max(int(image.width * height / image.height), 1)
    elif image.width > image.height:
        height = max(int(image.height * width / image.width), 1)
    if processor.kind == "nougat":
        return image.resize((width, height), Image.Resampling.BICUBIC, reducing_gap=2.0)
    return image.resize((width, height), method)


def _trim(pixels: Pixels, processor: Processor, canvas: Size, method: int) -> Image.Image:
    """Cuts away what has the colour of most corners, and fits the rest in grey."""
    corners = pixels[[0, 0, -1, -1], [0, -1, 0, -1]].tolist()
    distance = np.abs(pixels.astype(np.int16) - np.int16(max(corners, key=corners.count)))
    is_ink = cv2.cvtColor(distance.astype(np.uint8), cv2.COLOR_BGR2GRAY) > 15
    # These are torchvision's weights. They add up to less than 1, so that white becomes 254.
    grey = Image.fromarray((pixels @ np.array([0.2989, 0.587, 0.114], np.float32)).astype(np.uint8))
    image = grey.crop(Image.fromarray(is_ink).getbbox())
    side = min(canvas)
    short, long = side - 1, int((side - 1) * max(image.size) / min(image.size))
    if long > side:
        short, long = max(int(side * short / long), 1), side
    return image.resize((short, long) if image.width <= image.height else (long, short), method)


def _with_shortest_side(image: Image.Image, side: int, method: int) -> Image.Image:
    long = int(side * max(image.size) / min(image.size))
    if side * long > MAX_ENLARGED_PIXELS:
        side = max(int(side * (MAX_ENLARGED_PIXELS / (side * long)) ** 0.5), 1)
        long = int(side * max(image.size) / min(image.size))
    return image.resize((side, long) if image.width <= image.height else (long, side), method)
