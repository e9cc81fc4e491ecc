"""Finds the labelled lines on which an export is scored and calibrated."""

import logging
import tempfile
from collections.abc import Iterable
from contextlib import ExitStack
from typing import NamedTuple

import numpy as np

from raytrain_ocr.config import Config, DataConfig, with_overrides, with_values
from raytrain_ocr.data.hold_out import MAX_HELD_OUT
from raytrain_ocr.data.memory import Data, as_place
from raytrain_ocr.data.splits import open_dataset, pack_splits
from raytrain_ocr.data.storage.dataset import Dataset, Split
from raytrain_ocr.data.trained_on import SeenImages
from raytrain_ocr.errors import InputError
from raytrain_ocr.evaluation.evaluate import count_unreadable
from raytrain_ocr.files.location import Location
from raytrain_ocr.runs.checkpoint import Checkpoint

log = logging.getLogger(__name__)


class LabelledLine(NamedTuple):
    image: bytes
    label: str


def given_lines(data: Data, config: Config, seen: SeenImages) -> list[LabelledLine]:
    """Returns the readable lines of a source, shuffled. Of very many, it takes a sample."""
    with (
        as_place(data, config.data) as place,
        open_dataset(place, config, validation=True) as dataset,
    ):
        return _sample(dataset.whole(), seen)


def own_lines(saved: Checkpoint, overrides: Iterable[str]) -> list[LabelledLine]:
    """Works like `given_lines`, for the data on which the checkpoint's run was validated."""
    config, seen = with_overrides(saved.config, overrides), SeenImages.of(saved)
    if not saved.progress.step and saved.config.data.train == DataConfig().train:
        raise InputError(f"{saved.folder} has no validation data. Give labelled lines with --data.")
    try:
        with ExitStack() as stack:
            if sources := config.data.val:
                opened = (open_dataset(source, config, validation=True) for source in sources)
                packs = [pack for each in opened for pack in stack.enter_context(each).packs]
                return _sample(Dataset(packs).whole(), seen)
            # Added synthetic lines are never held out, so they need not be rendered.
            config = with_values(config, {"data.synthetic_share": 0})
            cache = Location.of(stack.enter_context(tempfile.TemporaryDirectory()))
            return _sample(pack_splits(config, cache, saved).open()[1], seen)
    except InputError as error:
        raise InputError(
            f"The run's validation data cannot be used. {error} Give labelled lines with --data."
        ) from None


def _sample(split: Split, seen: SeenImages) -> list[LabelledLine]:
    dataset, rows = split
    by_model = dataset.by_model()[rows]
    if by_model.all():
        raise InputError("It has no lines with a person's label.")
    if by_model.any():
        log.warning(f"{by_model.sum():,} lines are left out, because a model made their labels.")
    rows = rows[~by_model]
    count_unreadable(split, "are left out")
    rows = np.random.default_rng(0).permutation(rows[dataset.readable[rows]])[:MAX_HELD_OUT]
    if count := seen.count_trained_on(dataset.column("fingerprint")[rows]):
        log.warning(
            f"This model has trained on {'about ' * seen.is_sample}{count:,} of these "
            f"{len(rows):,} lines, so its scores and its confidence will be too high."
        )
    return [LabelledLine(dataset.value("image", row), dataset.value("label", row)) for row in rows]
