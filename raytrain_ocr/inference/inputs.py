"""Decodes the images that are given to the Reader."""

import os
from typing import NamedTuple

import numpy as np
from PIL import Image

from raytrain_ocr.data.images import (
    Pixels,
    UnreadableImage,
    decode,
    from_array,
    from_npy,
    naming_damage,
    printable,
    read_image_file,
    to_pixels,
)
from raytrain_ocr.data.sample import Outline, Sample
from raytrain_ocr.files.location import Location

ImageLike = str | os.PathLike | bytes | Image.Image | np.ndarray | Sample


class LoadedImage(NamedTuple):
    """A decoded image. An unreadable one has a fault and no pixels."""

    number: int  # Its index among the images that were given.
    name: str | None
    pixels: Pixels | None
    fault: str = ""
    corners: Outline | None = None  # See `Sample`.

    def describe(self, what: str) -> str:
        return f"The image {self.name or f'at index {self.number}'} {what}."


def load(image: ImageLike, index: int, channels: int) -> LoadedImage:
    name, corners = None, None
    if isinstance(image, Sample):
        name, corners = printable(image.name), image.corners
    elif isinstance(image, str | os.PathLike):
        name = printable(os.fspath(image))
    try:
        return LoadedImage(index, name, _to_pixels(image, channels), corners=corners)
    except UnreadableImage as error:
        return LoadedImage(index, name, None, str(error))


def bytes_held(image: ImageLike | LoadedImage) -> int:
    """Returns about how much memory an image takes while it waits."""
    content: object = image.image if isinstance(image, Sample) else image
    content = image.pixels if isinstance(image, LoadedImage) else content
    return len(content) if isinstance(content, bytes) else getattr(content, "nbytes", 0)


def _to_pixels(image: ImageLike | Location, channels: int) -> Pixels:
    """Decodes an image to (height, width, channels). Raises UnreadableImage if it cannot."""
    if isinstance(image, Sample):
        if image.fault:
            raise UnreadableImage(image.fault)
        image = image.image or b""
    if isinstance(image, str | os.PathLike | Location):
        file = image if isinstance(image, Location) else Location.of(image)
        data = read_image_file(file)
        image = from_npy(data) if file.uri.lower().endswith(".npy") else data
    if isinstance(image, np.ndarray):
        image = from_array(image)
    if isinstance(image, tuple | dict):
        raise UnreadableImage(f"is a {type(image).__name__}. Give the image alone")
    if not isinstance(image, Image.Image):
        return decode(image, channels)
    with naming_damage():  # Pillow reads an image's file only now.
        return to_pixels(image, channels)
