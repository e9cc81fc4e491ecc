"""Reads images with a checkpoint or an exported model. Needs neither Ray nor MLflow."""

import io
import logging
import os
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import count
from operator import length_hint
from typing import Any

import numpy as np
import torch
from PIL import Image

from raytrain_ocr.checkpoint import LANGUAGE, WEIGHTS, Checkpoint
from raytrain_ocr.config import Config, SvtrConfig, flatten, with_overrides, with_values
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
from raytrain_ocr.data.text_files import read_corpus, read_lexicon
from raytrain_ocr.errors import InputError
from raytrain_ocr.inference.evaluate import batch_pixels, batch_size, evaluate
from raytrain_ocr.inference.exported import Exported, is_exported
from raytrain_ocr.inference.findings import Findings
from raytrain_ocr.inference.report import check_replaceable, report_page
from raytrain_ocr.inference.survey import opened
from raytrain_ocr.location import Location
from raytrain_ocr.metrics import PROTOCOLS
from raytrain_ocr.models import build_model
from raytrain_ocr.models.language import Language
from raytrain_ocr.models.recognizer import Prediction, Recognizer

log = logging.getLogger(__name__)

ImageLike = str | os.PathLike | bytes | Image.Image | np.ndarray
Watch = Callable[[int, int], None]  # Is told how many images are read, and of how many.
_CHANNELS = ((), (1,), (3,), (4,))

# These describe the files that a run trained on, not the ones that it is now given.
_OF_THE_TRAINING_FILES = {
    "data.root": None,
    "data.format": None,
    "data.columns": None,
    "data.encoding": "utf-8",
    "data.dictionary_encoding": "utf-8",
    "data.corpus": None,
    "data.lexicon": None,
}
_SETTINGS = {
    *_OF_THE_TRAINING_FILES,
    *("model.beam", "model.ngram", "model.ngram_weight", "model.image.scale", "cluster.device"),
}


class Reader:
    """`Reader("runs/receipts").read(["line.png"])` gives a text and confidence for each image."""

    def __init__(self, checkpoint: str | os.PathLike[str], overrides: Iterable[str] = ()) -> None:
        self.source = os.fspath(checkpoint)
        exported = is_exported(checkpoint) and not Location.of(checkpoint).is_folder()
        self.config, self.model = (_exported if exported else _trained)(checkpoint, overrides)
        texts, words = read_corpus(self.config.data), read_lexicon(self.config.data)
        language = self.model.language.taught(self.config.model, texts, words, self.model.vocab)
        self.model.language = language

    def read(self, images: Iterable[ImageLike], watch: Watch | None = None) -> list[Prediction]:
        """Files, their bytes, Pillow images, or uint8 arrays in grey, RGB or RGBA; in order."""
        stacked = isinstance(images, np.ndarray) and images.ndim == 4
        if isinstance(images, ImageLike) and not stacked:
            raise TypeError("read takes a list of images; for one, write read([image])")
        total, predictions = length_hint(images), dict[int, Prediction]()
        for batch in self._batches(images):
            with torch.no_grad():
                read = self.model.read(stack(list(batch.values())).to(self.model.device))
            predictions.update(zip(batch, read, strict=True))
            if watch:
                watch(len(predictions), total)
        return [predictions[index] for index in range(len(predictions))]

    def evaluate(
        self,
        data: str | os.PathLike[str],
        protocol: str = "strict",
        intervals: bool = False,
        report: str | os.PathLike[str] | None = None,
        watch: Watch | None = None,
    ) -> dict[str, Any]:
        """Scores on labelled data, where an unreadable image is wrong. `report` is an HTML file."""
        fold = self._fold(protocol)
        if report is not None:
            check_replaceable(Location.of(report))
        with opened(os.fspath(data), self.config, validation=True) as dataset:
            if len(unreadable := np.flatnonzero(~dataset.readable)):
                first = f"{dataset.origin(unreadable[0])}: the image "
                first += dataset.value("fault", unreadable[0])
                if len(unreadable) == len(dataset):
                    raise InputError(f"No image is readable. {first}. Is data.root needed?")
                log.warning(f"{len(unreadable):,} unreadable images count as wrong. {first}.")
            findings, done = Findings(dataset, self.model.vocab, fold), count(1)

            def record(row: int, prediction: Prediction | None) -> None:
                findings.record(row, prediction)
                if watch:
                    watch(next(done), len(dataset))

            store, rows = ImageStore(dataset, self.model.image), np.arange(len(dataset))
            rates = evaluate(self.model, store, rows, fold=fold, record=record).rates()
            if report is not None:
                page = report_page(findings, rates, self.source, os.fspath(data), protocol)
                Location.of(report).write(page.encode(errors="replace"))
        scores: dict[str, Any] = rates | {"unreadable": len(unreadable)}
        return scores | {"intervals": findings.intervals} if intervals else scores

    def _fold(self, protocol: str) -> Callable[[str], str]:
        if protocol not in PROTOCOLS:
            raise InputError(f"There is no protocol {protocol}. Use one of {', '.join(PROTOCOLS)}.")
        if protocol != "strict" and self.model.vocab.tokenizer == "latex":
            raise InputError(f"The protocol {protocol} is for text. Formulas are scored strictly.")
        return PROTOCOLS[protocol]

    def _batches(self, images: Iterable[ImageLike]) -> Iterator[dict[int, tuple[Pixels, Size]]]:
        waiting: dict[int, dict[int, tuple[Pixels, Size]]] = defaultdict(dict)
        config, budget = self.model.image, batch_pixels(self.model.device)
        for index, image in enumerate(images):
            pixels = _pixels(image, config.channels, index)
            bucket = int(buckets_of([pixels.shape[0]], [pixels.shape[1]], config)[0])
            waiting[bucket][index] = place(pixels, config.sizes[bucket], config)
            if len(waiting[bucket]) == batch_size(self.model, config.sizes[bucket], budget):
                yield waiting.pop(bucket)
        yield from waiting.values()


def _trained(
    place: str | os.PathLike[str], overrides: Iterable[str]
) -> tuple[Config, Recognizer | Exported]:
    found = Checkpoint.find(place)
    stored = with_values(found.config, _OF_THE_TRAINING_FILES | {"cluster.device": "auto"})
    config = _changed(stored, overrides, _SETTINGS, "training")
    if config.cluster.device == "gpu" and not torch.cuda.is_available():
        raise InputError("cluster.device is gpu, but PyTorch finds no GPU on this machine.")
    on_gpu = config.cluster.device != "cpu" and torch.cuda.is_available()
    model = build_model(config.model, found.vocab).eval()
    model.load_state_dict(found.tensors(WEIGHTS))
    if LANGUAGE in found.checksums:
        model.language = Language.stored(found.tensors(LANGUAGE), found.vocab)
    return config, model.to("cuda" if on_gpu else "cpu")


def _exported(
    place: str | os.PathLike[str], overrides: Iterable[str]
) -> tuple[Config, Recognizer | Exported]:
    model = Exported.open(Location.of(place))
    stored = with_values(model.config, {"cluster.device": "cpu"})
    in_the_graph = set() if isinstance(stored.model, SvtrConfig) else {"model.beam"}
    settings = _SETTINGS - in_the_graph - {"cluster.device"}
    model.config = _changed(stored, overrides, settings, "export")
    return model.config, model


def _changed(stored: Config, overrides: Iterable[str], settings: set[str], event: str) -> Config:
    config = with_overrides(stored, overrides)
    before, after = flatten(stored.model_dump()), flatten(config.model_dump())
    if fixed := [key for key in after if after[key] != before.get(key) and key not in settings]:
        raise InputError(
            f"{fixed[0]} cannot change after {event}. "
            f"These can: {', '.join(sorted(settings & set(after)))}."
        )
    order = after.get("model.ngram")
    wants_new = config.data.corpus or order not in (0, before.get("model.ngram"))
    if wants_new and not (order and config.data.corpus):
        raise InputError("New n-grams need both model.ngram, such as 6, and text in data.corpus.")
    return config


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
        if name.lower().endswith(".npy"):
            image = _array(read_image_file(Location.of(name)))
        if isinstance(image, np.ndarray):
            shaped = image.ndim > 1 and image.size and image.shape[2:] in _CHANNELS
            if image.dtype != np.uint8 or not shaped:
                raise UnreadableImage("must be a uint8 array of (height, width[, channels])")
            image = Image.fromarray(image[..., 0] if image.shape[2:] == (1,) else image)
        if isinstance(image, Image.Image):
            return to_pixels(image, channels)
        return decode(
            image if isinstance(image, bytes) else read_image_file(Location.of(image)), channels
        )
    except UnreadableImage as fault:
        raise InputError(f"The image {name} {fault}.") from None


def _array(data: bytes) -> np.ndarray:
    try:
        return np.lib.format.read_array(io.BytesIO(data), allow_pickle=False)
    except (ValueError, MemoryError):
        raise UnreadableImage("is not a whole NumPy array of numbers") from None
