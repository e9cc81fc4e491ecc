"""Reads images with a checkpoint or an exported model. Needs neither Ray nor MLflow."""

import logging
import os
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from itertools import count
from operator import length_hint
from typing import Any, NamedTuple

import numpy as np
import torch

from raytrain_ocr.checkpoint import LANGUAGE, WEIGHTS, Checkpoint
from raytrain_ocr.config import Config, SvtrConfig, flatten, with_overrides, with_values
from raytrain_ocr.data.images import (
    Pixels,
    UnreadableImage,
)
from raytrain_ocr.data.loading.batch import stack
from raytrain_ocr.data.loading.canvas import Size, assign_buckets, place
from raytrain_ocr.data.loading.store import ImageStore
from raytrain_ocr.data.splits import open_dataset
from raytrain_ocr.data.text_files import read_corpus, read_lexicon
from raytrain_ocr.errors import InputError
from raytrain_ocr.inference.evaluate import batch_pixels, batch_size, evaluate
from raytrain_ocr.inference.findings import Findings
from raytrain_ocr.inference.inputs import ImageLike, printable, to_array
from raytrain_ocr.inference.onnx.exported import Exported, is_exported
from raytrain_ocr.inference.report import REPORT, report_page
from raytrain_ocr.inference.unlike_lines import describe_misfit
from raytrain_ocr.location import Location
from raytrain_ocr.metrics import PROTOCOLS
from raytrain_ocr.models import build_decoder, build_model
from raytrain_ocr.models.ctc.language_model import LanguageModel
from raytrain_ocr.models.recognizer import Prediction, Recognizer
from raytrain_ocr.outputs import check_file

log = logging.getLogger(__name__)

Watch = Callable[[int, int], None]  # Is told how many images are read, and of how many.
MESSAGES_SHOWN = 20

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


class Reading(NamedTuple):
    """An unreadable image has an error, and no text."""

    text: str | None = None
    confidence: float | None = None
    error: str | None = None
    warning: str | None = None


class Reader:
    """`Reader("runs/receipts").read(["line.png"])` gives a text and confidence for each image."""

    def __init__(self, checkpoint: str | os.PathLike[str], overrides: Iterable[str] = ()) -> None:
        self.model: Recognizer | Exported
        file = Location.of(checkpoint)
        if is_exported(checkpoint) and not file.is_folder():
            self.checkpoint = str(file)
            self.config, self.model = _exported(file, overrides)
            stored = self.model.language
        else:
            found = Checkpoint.find(checkpoint)
            self.checkpoint = str(found.folder)
            self.config, self.model = _trained(found, overrides)
            tensors = found.tensors(LANGUAGE) if LANGUAGE in found.checksums else {}
            stored = LanguageModel.stored(tensors, found.vocab)
        texts, words = read_corpus(self.config.data), read_lexicon(self.config.data)
        self.language = stored.fit(self.config.model, texts, words, self.model.vocab)
        if isinstance(self.model, Exported):
            self.decoder = self.model.build_decoder(self.language)
        else:
            self.decoder = build_decoder(self.model, self.language)

    def read(self, images: Iterable[ImageLike], watch: Watch | None = None) -> list[Prediction]:
        """Files, their bytes, Pillow images, or uint8 arrays in grey, RGB or RGBA; in order."""
        readings = self.read_each(images, watch, raises=True)
        return [Prediction(found.text or "", found.confidence or 0.0) for found in readings]

    def read_each(
        self, images: Iterable[ImageLike], watch: Watch | None = None, raises: bool = False
    ) -> list[Reading]:
        """As `read`, but it goes on after an unreadable image, unless `raises`."""
        stacked = isinstance(images, np.ndarray) and images.ndim == 4
        if isinstance(images, ImageLike) and not stacked:
            raise TypeError("read takes a list of images; for one, write read([image])")
        total, readings, done = length_hint(images), list[Reading](), 0
        for batch in self._batches(self._decoded(images, readings, raises)):
            with torch.no_grad():
                stacked_images = stack(list(batch.values())).to(self.model.device)
                read = self.decoder(self.model.infer(stacked_images))
            for index, found in zip(batch, read, strict=True):
                readings[index] = Reading(*found, warning=readings[index].warning)
            done += len(batch)
            if watch:
                watch(done, total)
        if warnings := [reading.warning for reading in readings if reading.warning]:
            log.warning(first_few(warnings))
        return readings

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
            check_file(Location.of(report), REPORT)
        with open_dataset(os.fspath(data), self.config, validation=True) as dataset:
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
            (tally,) = evaluate(self.model, [self.decoder], store, rows, fold=fold, record=record)
            rates = tally.rates()
            if report is not None:
                page = report_page(findings, rates, self.checkpoint, os.fspath(data), protocol)
                Location.of(report).write(page.encode(errors="replace"))
        scores: dict[str, Any] = rates | {"unreadable": len(unreadable)}
        return scores | {"intervals": findings.intervals} if intervals else scores

    def _fold(self, protocol: str) -> Callable[[str], str]:
        if protocol not in PROTOCOLS:
            raise InputError(f"There is no protocol {protocol}. Use one of {', '.join(PROTOCOLS)}.")
        if protocol != "strict" and self.model.vocab.tokenizer == "latex":
            raise InputError(f"The protocol {protocol} is for text. Formulas are scored strictly.")
        return lambda text: PROTOCOLS[protocol](self.model.vocab.clean(text))

    def _decoded(
        self, images: Iterable[ImageLike], readings: list[Reading], raises: bool
    ) -> Iterator[tuple[int, Pixels]]:
        """The readable images by index. `readings` gains an entry for every image."""
        config, formulas = self.model.image, self.model.vocab.tokenizer == "latex"
        for index, image in enumerate(images):
            name = os.fspath(image) if isinstance(image, str | os.PathLike) else f"at index {index}"
            try:
                pixels = to_array(image, config.channels)
            except UnreadableImage as fault:
                readings.append(Reading(error=f"The image {printable(name)} {fault}."))
                if raises:
                    raise InputError(readings[-1].error) from None
                continue
            misfit = describe_misfit(pixels, config, formulas)
            readings.append(Reading(warning=misfit and f"The image {name} {misfit}."))
            yield index, pixels

    def _batches(
        self, images: Iterable[tuple[int, Pixels]]
    ) -> Iterator[dict[int, tuple[Pixels, Size]]]:
        waiting: dict[int, dict[int, tuple[Pixels, Size]]] = defaultdict(dict)
        config, budget = self.model.image, batch_pixels(self.model.device)
        for index, pixels in images:
            bucket = int(assign_buckets([pixels.shape[0]], [pixels.shape[1]], config)[0])
            waiting[bucket][index] = place(pixels, config.sizes[bucket], config)
            if len(waiting[bucket]) == batch_size(self.model, config.sizes[bucket], budget):
                yield waiting.pop(bucket)
        yield from waiting.values()


def first_few(messages: list[str]) -> str:
    more = len(messages) - MESSAGES_SHOWN
    rest = [f"There are {more:,} more; `predict --json` names them all."] if more > 0 else []
    return "\n".join(messages[:MESSAGES_SHOWN] + rest)


def _trained(found: Checkpoint, overrides: Iterable[str]) -> tuple[Config, Recognizer]:
    stored = with_values(found.config, _OF_THE_TRAINING_FILES | {"cluster.device": "auto"})
    config = _changed(stored, overrides, _SETTINGS, "training")
    if config.cluster.device == "gpu" and not torch.cuda.is_available():
        raise InputError("cluster.device is gpu, but PyTorch finds no GPU on this machine.")
    on_gpu = config.cluster.device != "cpu" and torch.cuda.is_available()
    model = build_model(config.model, found.vocab).eval()
    model.load_state_dict(found.tensors(WEIGHTS))
    return config, model.to("cuda" if on_gpu else "cpu")


def _exported(file: Location, overrides: Iterable[str]) -> tuple[Config, Exported]:
    model = Exported.open(file)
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
