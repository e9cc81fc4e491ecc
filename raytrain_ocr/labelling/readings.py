"""Reads the lines of a dataset with a model, for the commands that make or judge labels."""

import logging
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from raytrain_ocr.data.storage.dataset import Dataset, Rows, Split
from raytrain_ocr.decoding.decoded import Decoded, Outputs
from raytrain_ocr.errors import InputError
from raytrain_ocr.inference.fetching import samples_of
from raytrain_ocr.inference.prediction import ImageResult
from raytrain_ocr.inference.reader import ProgressCallback, Reader

log = logging.getLogger(__name__)

# It is called with the rows of a batch, the model's outputs, and the texts that they decode to.
BatchCallback = Callable[[Rows, Outputs, list[Decoded]], None]

DOUBTFUL_BELOW = 0.9


class Reading(NamedTuple):
    row: int
    text: str
    confidence: float
    probability: float  # The network's own. Unlike the confidence, it is a product over the text.
    doubts: tuple[int, ...] = ()  # The positions in the text that the model is not sure of.

    @property
    def uncertainty(self) -> float:
        """The negative log-probability for each character, counting the end of the line as one."""
        return float(-np.log(max(self.probability, 1e-30)) / (len(self.text) + 1))


def readable_rows(dataset: Dataset, limit: float = 1.0) -> Rows:
    """Names the unreadable images, and raises InputError if their share is over `limit`."""
    if len(unreadable := np.flatnonzero(~dataset.readable)):
        faults = map(dataset.describe_fault, unreadable[:5])
        found = "\n  ".join(
            [f"{len(unreadable):,} of {len(dataset):,} images are unreadable.", *faults]
        )
        if len(unreadable) == len(dataset):
            raise InputError(f"{found}\nIf their paths start elsewhere, set data.root.")
        if len(unreadable) > limit * len(dataset):
            raise InputError(f"{found}\nTo leave them out, raise data.max_unreadable.")
        log.warning(f"{found}\nThey are left out.")
    return np.flatnonzero(dataset.readable)


def read_split(
    reader: Reader,
    split: Split,
    watch: ProgressCallback,
    on_batch: BatchCallback = lambda *_: None,
    with_doubts: bool = False,
) -> list[Reading]:
    """Returns the reading of each row, in order. The rows must be readable."""
    rows = split.rows
    results = reader.stream(
        samples_of(split),
        lambda done, _: watch(done, len(rows)),
        with_doubts and reader.engine.has_tokens,
        lambda indices, outputs, lines: on_batch(rows[indices], outputs, lines),
    )
    return [reading_of(row, result) for row, result in zip(rows.tolist(), results, strict=True)]


def reading_of(row: int, result: ImageResult) -> Reading:
    if result.error:
        raise InputError(result.error)
    numbers = result.confidence or 0.0, result.probability or 0.0
    return Reading(row, result.text or "", *numbers, tuple(_doubts(result)))


def _doubts(result: ImageResult) -> Iterator[int]:
    text, end = result.text or "", 0
    for piece in result.characters or ():
        start = text.index(piece.text, end)  # There may be a space between tokens.
        end = start + len(piece.text)
        if piece.confidence < DOUBTFUL_BELOW:
            yield from range(start, end)
