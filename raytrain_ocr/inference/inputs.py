"""The images that `predict` and the Reader are given, as pixels."""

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


def image_files(places: Sequence[str]) -> list[str]:
    """The files named, and the images in and below the folders named."""
    files = []
    for name in places:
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
    """A file's name, with an escape for each byte that is not UTF-8."""
    return os.fsencode(name).decode(errors="backslashreplace")


def to_array(image: ImageLike, channels: int) -> Pixels:
    """Returns (height, width, channels). Raises UnreadableImage."""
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
