"""Finds and decodes the images that are given to `predict` and to the Reader."""

import io
import os
from collections.abc import Sequence

import numpy as np
from PIL import Image

from raytrain_ocr.data.images import (
    SUFFIXES,
    Pixels,
    UnreadableImage,
    decode,
    read_image_file,
    to_pixels,
)
from raytrain_ocr.errors import InputError
from raytrain_ocr.location import Location

ImageLike = str | os.PathLike | bytes | Image.Image | np.ndarray
_CHANNELS = ((), (1,), (3,), (4,))


def image_files(paths: Sequence[str]) -> list[str]:
    """Returns the given files, and the images in the given folders and their subfolders."""
    files = []
    for name in paths:
        if not os.path.isdir(name):
            files.append(name)
        elif found := [
            os.path.join(folder, file)
            for folder, _, names in os.walk(name)
            for file in names
            if file.lower().endswith(SUFFIXES) and not file.startswith(".")
        ]:
            files += sorted(found)
        else:
            raise InputError(f"{name} holds no image ({', '.join(SUFFIXES)}).")
    return files


def printable(name: str) -> str:
    """Returns a file name with an escape sequence for each byte that is not UTF-8."""
    return os.fsencode(name).decode(errors="backslashreplace")


def to_array(image: ImageLike, channels: int) -> Pixels:
    """Decodes an image to (height, width, channels). Raises UnreadableImage if it cannot."""
    if isinstance(image, str | os.PathLike):
        file = Location.of(image)
        data = read_image_file(file)
        image = _load_npy(data) if file.name.lower().endswith(".npy") else data
    if isinstance(image, np.ndarray):
        shaped = image.ndim > 1 and image.size and image.shape[2:] in _CHANNELS
        if image.dtype != np.uint8 or not shaped:
            raise UnreadableImage("must be a uint8 array of (height, width[, channels])")
        image = Image.fromarray(image[..., 0] if image.shape[2:] == (1,) else image)
    return to_pixels(image, channels) if isinstance(image, Image.Image) else decode(image, channels)


def _load_npy(data: bytes) -> np.ndarray:
    try:
        return np.lib.format.read_array(io.BytesIO(data), allow_pickle=False)
    except (ValueError, MemoryError):
        raise UnreadableImage("is not a whole NumPy array of numbers") from None
