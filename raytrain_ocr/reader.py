"""Prediction with a checkpoint or an exported model. It needs neither Ray nor MLflow."""

import os
from collections.abc import Generator, Iterable
from operator import length_hint
from typing import TYPE_CHECKING

import numpy as np

from raytrain_ocr.config.loading import Overrides
from raytrain_ocr.errors import InputError
from raytrain_ocr.inference.engine import Engine
from raytrain_ocr.inference.inputs import ImageLike
from raytrain_ocr.inference.opening import open_engine
from raytrain_ocr.inference.pipeline import BatchCallback, Pipeline
from raytrain_ocr.inference.prediction import (
    MAX_ERROR,
    ImageResult,
    Prediction,
    ProgressCallback,
    logging_warnings,
)
from raytrain_ocr.runtime.progress import track

if TYPE_CHECKING:
    from raytrain_ocr.data.memory import Data
    from raytrain_ocr.evaluation.evaluate import Scores

PROGRESS_EVERY = 64


class Reader:
    """Recognises the text in images, and scores a model on labelled data.

    `Reader("runs/receipts").read(["line.png"])` returns a text and a confidence for each image.

    Args:
        checkpoint: A checkpoint's folder, a run's folder, an ONNX file from `export`, or a
            pretrained model: its name, `hf://ORG/NAME`, or its file or folder.
        overrides: `key=value` strings such as `model.beam=4`, or a dict of such keys. Only keys
            of decoding, of the device, of the image scale and of the data files can change.

    Attributes:
        checkpoint: The checkpoint or the file that was opened.
        config: Its config, with the overrides.
        vocab: Its dictionary.
        language: Its n-grams and its lexicon.
        engine: Runs the network, and turns its outputs into text.

    Raises:
        InputError: If the model cannot be opened, or an override is not allowed.
    """

    def __init__(
        self, checkpoint: str | os.PathLike[str] | Engine, overrides: Overrides = ()
    ) -> None:
        engine = (
            checkpoint if isinstance(checkpoint, Engine) else open_engine(checkpoint, overrides)
        )
        self.engine, self.checkpoint = engine, engine.name
        self.config, self.vocab = engine.config, engine.vocab
        self.language = engine.language

    def __repr__(self) -> str:
        return f"Reader({self.checkpoint!r})"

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
        for result in _results(Pipeline(self.engine), images, watch):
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
        return list(_results(Pipeline(self.engine, characters), images, watch))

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
        return _results(Pipeline(self.engine, characters, on_batch, early=True), images, watch)

    def predict(
        self,
        *sources: str | os.PathLike[str],
        characters: bool = False,
        alto: str | os.PathLike[str] | None = None,
        page_xml: str | os.PathLike[str] | None = None,
    ) -> Generator[ImageResult]:
        """Works like `stream`, on every line of the sources. It writes only as it is iterated.

        Args:
            sources: Images, folders or lists of them, annotated pages, or any labelled data.
            characters: As for `stream`. In XML, the words then have glyphs.
            alto: A new folder, which gets each annotated page as ALTO with its new text. A line
                that a person has checked in `data.corrections` gets that person's text.
            page_xml: The same, as PAGE XML.

        Raises:
            InputError: If a source is malformed or has no line, or the folder cannot be used.
        """
        # The imports are here because `read` needs no format, and most calls write no XML.
        from raytrain_ocr.inference.fetching import Lines, cut_pages

        if not (paths := [os.fspath(source) for source in sources]):
            raise InputError("Give at least one image, folder or list.")
        if alto and page_xml:
            raise InputError("Give --alto or --page-xml, not both.")
        if folder := alto or page_xml:
            from raytrain_ocr.inference.xml_output.writing import write_pages

            return write_pages(
                self.engine, paths, folder, "alto" if alto else "page_xml", characters
            )
        lines = Lines.of(paths, self.config.data)
        return track(self.stream(cut_pages(lines), None, characters), "Reading", lines.total)

    def evaluate(
        self,
        data: "Data",
        protocol: str = "strict",
        intervals: bool = False,
        report: str | os.PathLike[str] | None = None,
        watch: ProgressCallback | None = None,
        results: str | os.PathLike[str] | None = None,
        max_error: float = MAX_ERROR,
    ) -> "Scores":
        """Scores the model on labelled data. An unreadable image counts as wrong.

        Args:
            data: A place in any format that training accepts, pairs of (image, text), or a pandas,
                Arrow or Hugging Face table.
            protocol: How texts are normalised before they are compared: `strict`, `paddleocr`,
                `openocr` or `alphanumeric`.
            intervals: Whether to return 95% confidence intervals too.
            report: An HTML file to write, with charts and the worst mistakes.
            watch: Is called after each image with the number of images done and the total.
            results: A CSV or JSON Lines file to write, with the result of every sample.
            max_error: The share of wrong lines that is allowed among those accepted unseen.

        Returns:
            The scores by name, as `eval --json` prints them.

        Raises:
            InputError: If no image is readable, or an argument cannot be used.
        """
        # This import is here because prediction needs none of what scoring imports.
        from raytrain_ocr.evaluation.evaluate import evaluate

        return evaluate(self.engine, data, protocol, intervals, report, watch, results, max_error)


def _results(
    pipeline: Pipeline, images: Iterable[ImageLike], watch: ProgressCallback | None
) -> Generator[ImageResult]:
    stacked = isinstance(images, np.ndarray) and images.ndim == 4
    if isinstance(images, ImageLike) and not stacked:
        raise TypeError("read takes a list of images; for one, write read([image])")
    if hasattr(images, "columns") or hasattr(images, "column_names"):
        raise TypeError("read takes a list of images; give it the table's column of images")
    total, done = length_hint(images), 0
    for done, result in enumerate(logging_warnings(track(pipeline(images), "Reading", total)), 1):
        if watch and done % PROGRESS_EVERY == 0:
            watch(done, total)
        yield result
    if watch and done % PROGRESS_EVERY:
        watch(done, total)
