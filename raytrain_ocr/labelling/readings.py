"""Reads the lines of a dataset with a model, for the commands that make or judge labels."""

import logging
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from raytrain_ocr.data.storage.dataset import Dataset, Rows, Split
from raytrain_ocr.errors import InputError
from raytrain_ocr.inference.inputs import named_images
from raytrain_ocr.inference.reader import ProgressCallback, Reader
from raytrain_ocr.models.recognizer import Outputs

log = logging.getLogger(__name__)

# It is called with the rows of a batch, the model's outputs, and the texts that they decode to.
BatchCallback = Callable[[Rows, Outputs, list[str]], None]


class Reading(NamedTuple):
    row: int
    text: str
    confidence: float

    @property
    def uncertainty(self) -> float:
        """The negative log-probability for each character, counting the end of the line as one."""
        return float(-np.log(max(self.confidence, 1e-30)) / (len(self.text) + 1))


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
    reader: Reader, split: Split, watch: ProgressCallback, on_batch: BatchCallback = lambda *_: None
) -> list[Reading]:
    """Returns the reading of each row, in order. The rows must be readable."""
    rows = split.rows
    results = reader.read_each(
        named_images(split),
        lambda done, _: watch(done, len(rows)),
        raises=True,
        on_batch=lambda indices, outputs, texts: on_batch(rows[indices], outputs, texts),
    )
    return [
        Reading(row, result.text or "", result.confidence or 0.0)
        for row, result in zip(rows.tolist(), results, strict=True)
    ]
