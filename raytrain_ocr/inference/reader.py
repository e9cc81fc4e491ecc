"""Prediction with a checkpoint or an exported model. It needs neither Ray nor MLflow."""

import logging
import os
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from itertools import count
from operator import length_hint
from typing import Any, NamedTuple

import numpy as np
import torch

from raytrain_ocr.checkpoint import Checkpoint
from raytrain_ocr.config import Config, CtcConfig, flatten, with_overrides, with_values
from raytrain_ocr.data.audit import describe_marked
from raytrain_ocr.data.images import Pixels, UnreadableImage
from raytrain_ocr.data.loading.batch import stack
from raytrain_ocr.data.loading.canvas import Size, assign_buckets, place
from raytrain_ocr.data.loading.store import ImageStore
from raytrain_ocr.data.splits import open_dataset
from raytrain_ocr.data.storage.dataset import Dataset
from raytrain_ocr.data.text_files import read_corpus, read_lexicon
from raytrain_ocr.data.trained_on import SeenImages
from raytrain_ocr.errors import InputError
from raytrain_ocr.inference.evaluate import batch_pixels, batch_size, evaluate
from raytrain_ocr.inference.findings import Findings
from raytrain_ocr.inference.inputs import ImageLike, name_of, to_array
from raytrain_ocr.inference.onnx.exported import Exported, read_export
from raytrain_ocr.inference.report import REPORT, render_report
from raytrain_ocr.inference.sample_results import RESULTS, write_results
from raytrain_ocr.inference.unlike_lines import describe_misfit
from raytrain_ocr.location import Location
from raytrain_ocr.metrics import PROTOCOLS, SampleScore
from raytrain_ocr.models import build_decoder, load_model
from raytrain_ocr.models.ctc.language_model import LanguageModel
from raytrain_ocr.models.recognizer import Outputs, Prediction, Recognizer
from raytrain_ocr.outputs import check_file
from raytrain_ocr.pretrained import open_model

log = logging.getLogger(__name__)

# It is called with the number of images that are done, and the total.
ProgressCallback = Callable[[int, int], None]
MESSAGES_SHOWN = 20

# These keys describe the training files. They are reset, because the Reader is given other files.
_TRAINING_FILE_KEYS = {
    "data.root": None,
    "data.corrections": None,
    "data.format": None,
    "data.columns": None,
    "data.encoding": "utf-8",
    "data.dictionary_encoding": "utf-8",
    "data.corpus": None,
    "data.lexicon": None,
}
# The keys that may be overridden after training.
_OVERRIDABLE_KEYS = {
    *_TRAINING_FILE_KEYS,
    *("model.beam", "model.ngram", "model.ngram_weight", "model.image.scale", "cluster.device"),
}


class ImageResult(NamedTuple):
    """The result of `read_each` for one image. An unreadable image has an error and no text."""

    text: str | None = None
    confidence: float | None = None
    error: str | None = None
    warning: str | None = None


class Reader:
    """Recognises the text in images, and scores a model on labelled data.

    `Reader("runs/receipts").read(["line.png"])` returns a text and a confidence for each image.

    Args:
        checkpoint: A checkpoint's folder, a run's folder, an ONNX file from `export`, or a
            pretrained model: its name, `hf://ORG/NAME`, or its file or folder.
        overrides: `key=value` strings, such as `model.beam=4` or `cluster.device=cpu`. Only keys
            of decoding, of the device, of the image scale and of the data files can change.

    Attributes:
        checkpoint: The checkpoint or the file that was opened.
        config: Its config, with the overrides.
        model: The network, or the exported model.
        language: The n-grams and the lexicon.
        decoder: Turns the model's outputs into text.
        seen: The images that its run has used, as far as they are known.

    Raises:
        InputError: If the model cannot be opened, or an override is not allowed.
    """

    def __init__(self, checkpoint: str | os.PathLike[str], overrides: Iterable[str] = ()) -> None:
        self.model: Recognizer | Exported
        if content := read_export(checkpoint):
            file = Location.of(checkpoint)
            self.checkpoint = str(file)
            self.config, self.model = _load_exported(Exported(content, file), overrides)
            stored, self.seen = self.model.language, SeenImages()
        else:
            saved = open_model(checkpoint)
            self.checkpoint = str(saved.folder)
            self.config, self.model = _load_checkpoint(saved, overrides)
            stored, self.seen = LanguageModel.from_checkpoint(saved), SeenImages.of(saved)
        texts, words = read_corpus(self.config.data), read_lexicon(self.config.data)
        self.language = stored.fit(self.config.model, texts, words, self.model.vocab)
        if isinstance(self.model, Exported):
            self.decoder = self.model.build_decoder(self.language)
        else:
            self.decoder = build_decoder(self.model, self.language)

    def read(
        self, images: Iterable[ImageLike], watch: ProgressCallback | None = None
    ) -> list[Prediction]:
        """Recognises the text in each image.

        Args:
            images: Paths, the bytes of image files, Pillow images, or uint8 arrays of
                (height, width[, channels]) in grey, RGB or RGBA.
            watch: Is called after each batch with the number of images done and the total.

        Returns:
            The text and the confidence of each image, in the order of `images`.

        Raises:
            InputError: If an image is unreadable.
        """
        results = self.read_each(images, watch, raises=True)
        return [Prediction(result.text or "", result.confidence or 0.0) for result in results]

    def read_each(
        self,
        images: Iterable[ImageLike],
        watch: ProgressCallback | None = None,
        raises: bool = False,
        on_batch: Callable[[list[int], Outputs, list[str]], None] = lambda *_: None,
    ) -> list[ImageResult]:
        """Works like `read`, but continues after an unreadable image.

        Args:
            images: As for `read`.
            watch: As for `read`.
            raises: Raises InputError at the first unreadable image, as `read` does.
            on_batch: Is called with the indices, the model's outputs and the texts of each batch.

        Returns:
            The `text`, `confidence`, `error` and `warning` of each image, in the order of `images`.
        """
        stacked = isinstance(images, np.ndarray) and images.ndim == 4
        if isinstance(images, ImageLike) and not stacked:
            raise TypeError("read takes a list of images; for one, write read([image])")
        total, results, done = length_hint(images), list[ImageResult](), 0
        for batch in self._batches(self._decode_images(images, results, raises)):
            with torch.no_grad():
                outputs = self.model.infer(stack(list(batch.values())).to(self.model.device))
                predictions = self.decoder(outputs)
                on_batch(list(batch), outputs, [prediction.text for prediction in predictions])
            for index, prediction in zip(batch, predictions, strict=True):
                results[index] = ImageResult(*prediction, warning=results[index].warning)
            done += len(batch)
            if watch:
                watch(done, total)
        if warnings := [result.warning for result in results if result.warning]:
            log.warning(first_few(warnings))
        return results

    def evaluate(
        self,
        data: str | os.PathLike[str],
        protocol: str = "strict",
        intervals: bool = False,
        report: str | os.PathLike[str] | None = None,
        watch: ProgressCallback | None = None,
        results: str | os.PathLike[str] | None = None,
    ) -> dict[str, Any]:
        """Scores the model on labelled data. An unreadable image counts as wrong.

        Args:
            data: The labelled data, in any format that training accepts.
            protocol: How texts are normalised before they are compared: `strict`, `paddleocr`,
                `openocr` or `alphanumeric`.
            intervals: Whether to return 95% confidence intervals too.
            report: An HTML file to write, with charts and the worst mistakes.
            watch: Is called after each image with the number of images done and the total.
            results: A CSV or JSON Lines file to write, with the result of every sample.

        Returns:
            The metrics by name, the number of `unreadable` images, and `intervals` if requested.
            If the model has trained on some of the images, `trained_on` counts them.

        Raises:
            InputError: If no image is readable, or an argument cannot be used.
        """
        normalize = self._normalizer(protocol)
        for file, kind in ((report, REPORT), (results, RESULTS)):
            if file is not None:
                check_file(Location.of(file), kind)
        with open_dataset(os.fspath(data), self.config, validation=True) as dataset:
            if results is not None and str(Location.of(results)) == dataset.packs[0].source:
                raise InputError(f"{results} holds the labels. Give another name for the results.")
            if len(unreadable := np.flatnonzero(~dataset.readable)):
                first = dataset.describe_fault(unreadable[0])
                if len(unreadable) == len(dataset):
                    raise InputError(f"No image is readable. {first}. Is data.root needed?")
                log.warning(f"{len(unreadable):,} unreadable images count as wrong. {first}.")
            seen = self._check_independence(dataset)
            findings, done = Findings(dataset, self.model.vocab, normalize), count(1)

            def on_sample(row: int, prediction: Prediction | None, score: SampleScore) -> None:
                findings.record(row, prediction, score)
                if watch:
                    watch(next(done), len(dataset))

            store, rows = ImageStore(dataset, self.model.image), np.arange(len(dataset))
            (tally,) = evaluate(
                self.model, [self.decoder], store, rows, normalize=normalize, on_sample=on_sample
            )
            rates = tally.rates()
            if report is not None:
                page = render_report(findings, rates, self.checkpoint, os.fspath(data), protocol)
                Location.of(report).write(page.encode(errors="replace"))
            if results is not None:
                write_results(findings, Location.of(results))
        scores: dict[str, Any] = rates | {"unreadable": len(unreadable)}
        scores |= {"trained_on": seen} if seen else {}
        return scores | {"intervals": findings.intervals} if intervals else scores

    def _check_independence(self, dataset: Dataset) -> int:
        """Warns of what inflates the scores. Returns how many of the images were trained on."""
        for note in describe_marked(dataset):
            log.warning(note)
        seen = self.seen.count_trained_on(dataset.column("fingerprint")[dataset.readable])
        if seen:
            log.warning(
                f"This model has trained on {'about ' * self.seen.is_sample}{seen:,} of these "
                f"{len(dataset):,} images. The scores are too high for new images, and wrong "
                "labels stay hidden; `data suspects` finds those."
            )
        return seen

    def _normalizer(self, protocol: str) -> Callable[[str], str]:
        """Returns the function that normalises a text for this protocol."""
        if protocol not in PROTOCOLS:
            raise InputError(f"There is no protocol {protocol}. Use one of {', '.join(PROTOCOLS)}.")
        if protocol != "strict" and self.model.vocab.tokenizer == "latex":
            raise InputError(f"The protocol {protocol} is for text. Formulas are scored strictly.")
        return lambda text: PROTOCOLS[protocol](self.model.vocab.clean(text))

    def _decode_images(
        self, images: Iterable[ImageLike], results: list[ImageResult], raises: bool
    ) -> Iterator[tuple[int, Pixels]]:
        """Yields the index and pixels of readable images. Adds to `results` for every image."""
        config, formulas = self.model.image, self.model.vocab.tokenizer == "latex"
        for index, image in enumerate(images):
            name = name_of(image, index)
            try:
                pixels = to_array(image, config.channels)
            except UnreadableImage as error:
                results.append(ImageResult(error=f"The image {name} {error}."))
                if raises:
                    raise InputError(results[-1].error) from None
                continue
            misfit = describe_misfit(pixels, config, formulas)
            results.append(ImageResult(warning=misfit and f"The image {name} {misfit}."))
            yield index, pixels

    def _batches(
        self, images: Iterable[tuple[int, Pixels]]
    ) -> Iterator[dict[int, tuple[Pixels, Size]]]:
        """Groups the images by bucket. Yields each batch as placed images by their index."""
        waiting: dict[int, dict[int, tuple[Pixels, Size]]] = defaultdict(dict)
        config, budget = self.model.image, batch_pixels(self.model.device)
        for index, pixels in images:
            bucket = int(assign_buckets([pixels.shape[0]], [pixels.shape[1]], config)[0])
            waiting[bucket][index] = place(pixels, config.sizes[bucket], config)
            if len(waiting[bucket]) == batch_size(self.model, config.sizes[bucket], budget):
                yield waiting.pop(bucket)
        yield from waiting.values()


def first_few(messages: list[str]) -> str:
    """Joins the first MESSAGES_SHOWN messages, and says how many more there are."""
    more = len(messages) - MESSAGES_SHOWN
    rest = [f"There are {more:,} more; `predict --json` names them all."] if more > 0 else []
    return "\n".join(messages[:MESSAGES_SHOWN] + rest)


def choose_device(setting: str) -> torch.device:
    """Returns the device of this machine that `cluster.device` stands for."""
    if setting == "gpu" and not torch.cuda.is_available():
        raise InputError("cluster.device is gpu, but PyTorch finds no GPU on this machine.")
    on_gpu = setting != "cpu" and torch.cuda.is_available()
    return torch.device("cuda", torch.cuda.current_device()) if on_gpu else torch.device("cpu")


def _load_checkpoint(saved: Checkpoint, overrides: Iterable[str]) -> tuple[Config, Recognizer]:
    stored = with_values(saved.config, _TRAINING_FILE_KEYS | {"cluster.device": "auto"})
    config = _apply_overrides(stored, overrides, _OVERRIDABLE_KEYS, "training")
    return config, load_model(saved, config.model).to(choose_device(config.cluster.device))


def _load_exported(model: Exported, overrides: Iterable[str]) -> tuple[Config, Exported]:
    stored = with_values(model.config, {"cluster.device": "cpu"})
    fixed_in_graph = set() if isinstance(stored.model, CtcConfig) else {"model.beam"}
    allowed = _OVERRIDABLE_KEYS - fixed_in_graph - {"cluster.device"}
    model.config = _apply_overrides(stored, overrides, allowed, "export")
    return model.config, model


def _apply_overrides(
    stored: Config, overrides: Iterable[str], allowed: set[str], event: str
) -> Config:
    """Applies overrides of `allowed` keys. `event` names what has fixed the other keys."""
    config = with_overrides(stored, overrides)
    before, after = flatten(stored.model_dump()), flatten(config.model_dump())
    if fixed := [key for key in after if after[key] != before.get(key) and key not in allowed]:
        raise InputError(
            f"{fixed[0]} cannot change after {event}. "
            f"These can: {', '.join(sorted(allowed & set(after)))}."
        )
    order = after.get("model.ngram")
    wants_new = config.data.corpus or order not in (0, before.get("model.ngram"))
    if wants_new and not (order and config.data.corpus):
        raise InputError("New n-grams need both model.ngram, such as 6, and text in data.corpus.")
    return config
