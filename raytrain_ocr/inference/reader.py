"""Prediction with a checkpoint or an exported model. It needs neither Ray nor MLflow."""

import logging
import os
from collections.abc import Callable, Generator, Iterable
from operator import length_hint
from typing import Any

import numpy as np

from raytrain_ocr.config.loading import parse_overrides
from raytrain_ocr.data.text_files import read_corpus, read_lexicon
from raytrain_ocr.errors import InputError
from raytrain_ocr.inference.engine import Engine
from raytrain_ocr.inference.inputs import ImageLike
from raytrain_ocr.inference.opening import open_engine
from raytrain_ocr.inference.pipeline import BatchCallback, Pipeline
from raytrain_ocr.inference.prediction import ImageResult, Prediction
from raytrain_ocr.runtime.logged_warnings import collect_warnings

log = logging.getLogger(__name__)

# It is called with the number of images that are done, and the total, or 0 if that is unknown.
ProgressCallback = Callable[[int, int], None]
MESSAGES_SHOWN = 20
PROGRESS_EVERY = 64
MAX_ERROR = 0.01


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
        vocab: Its dictionary.
        engine: Runs the network.
        language: The n-grams and the lexicon.
        decoder: Turns the network's outputs into text.

    Raises:
        InputError: If the model cannot be opened, or an override is not allowed.
    """

    def __init__(
        self, checkpoint: str | os.PathLike[str] | Engine, overrides: Iterable[str] = ()
    ) -> None:
        self.overrides = list(overrides)
        with collect_warnings() as self.warnings:  # A report repeats them.
            self.engine = (
                checkpoint
                if isinstance(checkpoint, Engine)
                else open_engine(checkpoint, self.overrides)
            )
            self.checkpoint, self.config = self.engine.name, self.engine.config
            self.vocab = self.engine.vocab
            texts, words = read_corpus(self.config.data), read_lexicon(self.config.data)
            self.language = self.engine.language.fit(self.config.model, texts, words, self.vocab)
            self.decoder = self.engine.build_decoder(self.language)
        if "model.ngram_weight" in parse_overrides(self.overrides) and not self.language.ngrams:
            raise InputError(f"{self.checkpoint} has no n-grams, so leave out model.ngram_weight.")

    def read(
        self, images: Iterable[ImageLike], watch: ProgressCallback | None = None
    ) -> list[Prediction]:
        """Recognises the text in each image.

        Args:
            images: Paths, the bytes of image files, Pillow images, or uint8 arrays of
                (height, width[, channels]) in grey, RGB or RGBA.
            watch: Is called now and then with the number of images done and the total.

        Returns:
            The text and the confidence of each image, in the order of `images`.

        Raises:
            InputError: If an image is unreadable.
        """
        predictions = []
        for result in self._results(Pipeline(self.engine, self.decoder), images, watch):
            if result.error:
                raise InputError(result.error)
            predictions.append(Prediction(result.text or "", result.confidence or 0.0))
        return predictions

    def read_each(
        self,
        images: Iterable[ImageLike],
        watch: ProgressCallback | None = None,
        characters: bool = False,
    ) -> list[ImageResult]:
        """Returns the results of `stream` as a list."""
        return list(self._results(Pipeline(self.engine, self.decoder, characters), images, watch))

    def stream(
        self,
        images: Iterable[ImageLike],
        watch: ProgressCallback | None = None,
        characters: bool = False,
        on_batch: BatchCallback | None = None,
    ) -> Generator[ImageResult]:
        """Yields the results in the order of `images`, while later images are still being read.

        It continues after an unreadable image, and its memory does not grow with their number. It
        takes up to a few thousand images ahead, so `images` must not wait for a result.

        Args:
            images: As for `read`.
            watch: As for `read`.
            characters: Whether each result has its `characters` and `words`.
            on_batch: Is called with the indices, the network's outputs and the texts of each
                batch, possibly from several threads.
        """
        pipeline = Pipeline(self.engine, self.decoder, characters, on_batch, early=True)
        return self._results(pipeline, images, watch)

    def evaluate(
        self,
        data: str | os.PathLike[str],
        protocol: str = "strict",
        intervals: bool = False,
        report: str | os.PathLike[str] | None = None,
        watch: ProgressCallback | None = None,
        results: str | os.PathLike[str] | None = None,
        max_error: float = MAX_ERROR,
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
            max_error: The share of wrong lines that is allowed among those accepted unseen.

        Returns:
            The metrics by name, the number of `unreadable` images, the `protocol`, the
            `data_digest`, and `intervals` if requested. If the model has trained on some of the
            images, `trained_on` counts them.

        Raises:
            InputError: If no image is readable, or an argument cannot be used.
        """
        # This import is here because prediction needs none of what scoring imports.
        from raytrain_ocr.evaluation.evaluate import score_source

        pipeline = Pipeline(self.engine, self.decoder)
        source = os.fspath(data)
        return score_source(
            pipeline, source, protocol, intervals, report, watch, results, max_error, self.warnings
        )

    def _results(
        self, pipeline: Pipeline, images: Iterable[ImageLike], watch: ProgressCallback | None
    ) -> Generator[ImageResult]:
        stacked = isinstance(images, np.ndarray) and images.ndim == 4
        if isinstance(images, ImageLike) and not stacked:
            raise TypeError("read takes a list of images; for one, write read([image])")
        if pipeline.with_characters and not self.engine.has_tokens:
            raise InputError(f"{self.checkpoint} gives no characters. Export its checkpoint again.")
        total, done, warnings = length_hint(images), 0, Messages()
        for result in pipeline(images):
            warnings.add(result.warning)
            done += 1
            if watch and done % PROGRESS_EVERY == 0:
                watch(done, total)
            yield result
        if watch and done % PROGRESS_EVERY:
            watch(done, total)
        if warnings.count:
            log.warning(str(warnings))


class Messages:
    """Keeps the first MESSAGES_SHOWN messages, and counts them all."""

    def __init__(self, where: str = "; `predict --json` names them all") -> None:
        self.first, self.count, self._where = list[str](), 0, where

    def add(self, message: str | None) -> None:
        if message:
            self.count += 1
            self.first += [message] * (self.count <= MESSAGES_SHOWN)

    def __str__(self) -> str:
        more = self.count - len(self.first)
        rest = [f"There are {more:,} more{self._where}."] if more else []
        return "\n".join(self.first + rest)
