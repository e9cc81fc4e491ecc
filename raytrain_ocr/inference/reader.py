"""Reads images with a checkpoint. Needs neither Ray nor MLflow."""

import logging
import os
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np
import torch
from PIL import Image

from raytrain_ocr.checkpoint import WEIGHTS, Checkpoint
from raytrain_ocr.config import flatten, with_overrides, with_values
from raytrain_ocr.data.batch import stack
from raytrain_ocr.data.canvas import Size, buckets_of, place
from raytrain_ocr.data.images import (
    SUFFIXES,
    Pixels,
    UnreadableImage,
    decode,
    read_image_file,
    to_pixels,
)
from raytrain_ocr.data.store import ImageStore
from raytrain_ocr.errors import InputError
from raytrain_ocr.inference.evaluate import BATCH_SIZE, evaluate
from raytrain_ocr.inference.survey import opened
from raytrain_ocr.location import Location
from raytrain_ocr.models import build_model
from raytrain_ocr.models.recognizer import Prediction

log = logging.getLogger(__name__)

ImageLike = str | os.PathLike | bytes | Image.Image | np.ndarray
_CHANNELS = ((), (1,), (3,), (4,))

# These describe the files that a run trained on, not the ones that it is now given.
_OF_THE_TRAINING_FILES = {
    "data.root": None,
    "data.format": None,
    "data.columns": None,
    "data.encoding": "utf-8",
}
_SETTINGS = {*_OF_THE_TRAINING_FILES, "model.beam", "model.image.scale", "cluster.device"}


class Reader:
    """`Reader("runs/receipts").read(["line.png"])` gives a text and confidence for each image."""

    def __init__(self, checkpoint: str | os.PathLike[str], overrides: Iterable[str] = ()) -> None:
        found = Checkpoint.find(checkpoint)
        stored = with_values(found.config, _OF_THE_TRAINING_FILES | {"cluster.device": "auto"})
        self.config = with_overrides(stored, overrides)
        before, after = flatten(stored.model_dump()), flatten(self.config.model_dump())
        if fixed := [
            key for key in after if after[key] != before.get(key) and key not in _SETTINGS
        ]:
            raise InputError(
                f"{fixed[0]} cannot change after training. "
                f"These can: {', '.join(sorted(_SETTINGS & set(after)))}."
            )
        if self.config.cluster.device == "gpu" and not torch.cuda.is_available():
            raise InputError("cluster.device is gpu, but PyTorch finds no GPU on this machine.")
        on_gpu = self.config.cluster.device != "cpu" and torch.cuda.is_available()
        self.model = build_model(self.config.model, found.vocab).eval()
        self.model.load_state_dict(found.tensors(WEIGHTS))
        self.model.to("cuda" if on_gpu else "cpu")

    def read(self, images: Iterable[ImageLike]) -> list[Prediction]:
        """Files, their bytes, Pillow images, or uint8 arrays in grey, RGB or RGBA; in order."""
        if isinstance(images, ImageLike):
            raise TypeError("read takes a list of images; for one, write read([image])")
        predictions: dict[int, Prediction] = {}
        for batch in self._batches(images):
            with torch.no_grad():
                read = self.model.read(stack(list(batch.values())).to(self.model.device))
            predictions.update(zip(batch, read, strict=True))
        return [predictions[index] for index in range(len(predictions))]

    def evaluate(self, data: str | os.PathLike[str]) -> dict[str, Any]:
        """Strict scores on labelled data. An unreadable image counts as wrong."""
        with opened(os.fspath(data), self.config, validation=True) as dataset:
            if len(unreadable := np.flatnonzero(~dataset.readable)):
                first = f"{dataset.origin(unreadable[0])}: the image "
                first += dataset.value("fault", unreadable[0])
                if len(unreadable) == len(dataset):
                    raise InputError(f"No image is readable. {first}. Is data.root needed?")
                log.warning(f"{len(unreadable):,} unreadable images count as wrong. {first}.")
            store = ImageStore(dataset, self.model.image)
            rates = evaluate(self.model, store, np.arange(len(dataset))).rates()
        return rates | {"unreadable": len(unreadable)}

    def _batches(self, images: Iterable[ImageLike]) -> Iterator[dict[int, tuple[Pixels, Size]]]:
        waiting: dict[int, dict[int, tuple[Pixels, Size]]] = defaultdict(dict)
        config = self.model.image
        for index, image in enumerate(images):
            pixels = _pixels(image, config.channels, index)
            bucket = int(buckets_of([pixels.shape[0]], [pixels.shape[1]], config)[0])
            waiting[bucket][index] = place(pixels, config.sizes[bucket], config)
            if len(waiting[bucket]) == BATCH_SIZE:
                yield waiting.pop(bucket)
        yield from waiting.values()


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


def _pixels(image: ImageLike, channels: int, index: int) -> Pixels:
    name = os.fspath(image) if isinstance(image, str | os.PathLike) else f"at index {index}"
    try:
        if isinstance(image, np.ndarray):
            if image.dtype != np.uint8 or not image.size or image.shape[2:] not in _CHANNELS:
                raise UnreadableImage("must be a uint8 array of (height, width[, channels])")
            image = Image.fromarray(image[..., 0] if image.shape[2:] == (1,) else image)
        if isinstance(image, Image.Image):
            return to_pixels(image, channels)
        return decode(
            image if isinstance(image, bytes) else read_image_file(Location.of(image)), channels
        )
    except UnreadableImage as fault:
        raise InputError(f"The image {name} {fault}.") from None
