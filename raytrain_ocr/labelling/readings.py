"""Reads the lines of a dataset with a model, for the commands that make or judge labels."""

import logging
from typing import NamedTuple

import numpy as np

from raytrain_ocr.data.storage.dataset import Dataset, Rows, Split
from raytrain_ocr.errors import InputError
from raytrain_ocr.inference.fetching import samples_of
from raytrain_ocr.inference.pipeline import Pipeline
from raytrain_ocr.inference.prediction import logging_warnings
from raytrain_ocr.runtime.progress import track

log = logging.getLogger(__name__)


class Reading(NamedTuple):
    row: int
    text: str
    confidence: float
    probability: float  # The network's own. Unlike the confidence, it is a product over the text.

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


def read_split(pipeline: Pipeline, split: Split) -> list[Reading]:
    """Returns the reading of each row, in order. The rows must be readable."""
    readings, results = [], track(pipeline(samples_of(split)), "Reading", len(split.rows))
    for row, result in zip(split.rows.tolist(), logging_warnings(results), strict=True):
        if result.error:
            raise InputError(result.error)
        numbers = result.confidence or 0.0, result.probability or 0.0
        readings.append(Reading(row, result.text or "", *numbers))
    return readings
