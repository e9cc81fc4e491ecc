"""Finds and decodes the images that are given to `predict` and to the Reader."""

import io
import logging
import os
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from itertools import chain
from typing import NamedTuple

import numpy as np
from PIL import Image

from raytrain_ocr.config.schema import DataConfig, SourceConfig
from raytrain_ocr.data.audit import describe_marked
from raytrain_ocr.data.formats.unlabelled import TEXT_SUFFIXES, is_image_folder
from raytrain_ocr.data.images import (
    SUFFIXES,
    Pixels,
    UnreadableImage,
    decode,
    read_image_file,
    to_pixels,
)
from raytrain_ocr.data.splits import open_unlabelled_dataset
from raytrain_ocr.data.storage.dataset import Split
from raytrain_ocr.errors import InputError
from raytrain_ocr.location import Location

log = logging.getLogger(__name__)


class NamedImage(NamedTuple):
    """The bytes of an image that has no file of its own, with a name for messages."""

    name: str
    data: bytes
    fault: str | None = None  # Why it is unreadable, if that is known already.


ImageLike = str | os.PathLike | bytes | Image.Image | np.ndarray | NamedImage
_LISTING_SUFFIXES = (*TEXT_SUFFIXES, ".xml", ".json", ".jsonl", ".parquet", ".mdb")
_CHANNELS = ((), (1,), (3,), (4,))


@contextmanager
def open_images(
    paths: Sequence[str], data: DataConfig
) -> Iterator[tuple[list[str], Iterator[ImageLike]]]:
    """Yields the names and the images of what `predict` is given.

    Args:
        paths: Image files, folders of them, lists of images, or any other source.
        data: Says how to read the last two.
    """
    names, parts = list[str](), list[Iterable[ImageLike]]()
    with ExitStack() as opened:
        for path in paths:
            is_source = os.path.isdir(path) and not is_image_folder(Location.of(path))
            if is_source or path.lower().endswith(_LISTING_SUFFIXES):
                lines = opened.enter_context(open_unlabelled_dataset(SourceConfig(path=path), data))
                for note in describe_marked(lines):
                    log.info(note)
                names += lines.texts("name").to_pylist()
                parts.append(named_images(lines.whole()))
            else:
                names += (files := image_files(path))
                parts.append(files)
        yield names, chain(*parts)


def named_images(split: Split) -> Iterator[NamedImage]:
    for row in split.rows:
        yield NamedImage(*(split.dataset.value(key, row) for key in ("name", "image", "fault")))


def image_files(path: str) -> list[str]:
    """Returns the file, or the images in the folder and its subfolders."""
    if not os.path.isdir(path):
        return [path]
    found = sorted(
        os.path.join(folder, file)
        for folder, _, names in os.walk(path)
        for file in names
        if file.lower().endswith(SUFFIXES) and not file.startswith(".")
    )
    if not found:
        raise InputError(f"{path} holds no image ({', '.join(SUFFIXES)}).")
    return found


def printable(name: str) -> str:
    """Returns a file name with an escape sequence for each byte that is not UTF-8."""
    return os.fsencode(name).decode(errors="backslashreplace")


def name_of(image: ImageLike, index: int) -> str:
    """Returns what completes "The image ..." in a message."""
    if isinstance(image, NamedImage):
        return image.name
    return (
        printable(os.fspath(image)) if isinstance(image, str | os.PathLike) else f"at index {index}"
    )


def to_array(image: ImageLike, channels: int) -> Pixels:
    """Decodes an image to (height, width, channels). Raises UnreadableImage if it cannot."""
    if isinstance(image, NamedImage):
        if image.fault:
            raise UnreadableImage(image.fault)
        image = image.data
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
