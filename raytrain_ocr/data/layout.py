"""Detects the direction of the text, and whether tall crops should be rotated."""

import unicodedata
from collections.abc import Sequence
from typing import Any

import numpy as np
import pyarrow.compute as pc

from raytrain_ocr.config import Config, flatten, with_values
from raytrain_ocr.data.images import should_rotate
from raytrain_ocr.data.storage.dataset import Dataset, Rows
from raytrain_ocr.text.unicode import main_direction

# The candidates for `model.image.rotate_tall`, as height over width. The first does not suit all
# data, because an upright 1 or I is often taller than that.
ROTATION_RATIOS = (1.5, 2.0, 3.0)
LABELS_SAMPLED = 10_000
TURNED_ADVICE = (
    "its first corner counts as the top left of the text. If the crop is not upright in "
    "`data preview`, begin the box at that corner"
)


def find_layout(dataset: Dataset | None, texts: Sequence[str], tokenizer: str) -> dict[str, Any]:
    """Returns what `auto` stands for in `model.direction` and `model.image.rotate_tall`.

    The result is keyed by dotted config key. `texts` are those of the synthetic lines, and decide
    the direction if there are no real labels.
    """
    if tokenizer == "latex":  # A tall formula is a fraction or a matrix, not a vertical line.
        return {"model.direction": "ltr", "model.image.rotate_tall": None}
    labels = dataset.whole().distinct_labels(LABELS_SAMPLED) if dataset else []
    return {
        "model.direction": main_direction(labels or texts[:LABELS_SAMPLED]),
        "model.image.rotate_tall": _best_rotation_ratio(dataset) if dataset else None,
    }


def with_layout(config: Config, layout: dict[str, Any]) -> Config:
    """Returns `config` with the values of `layout` in those keys that are set to `auto`."""
    given = flatten(config.model.model_dump(), "model.")
    return with_values(config, {k: value for k, value in layout.items() if given[k] == "auto"})


def vertical_lines(dataset: Dataset) -> Rows:
    """Returns the rows whose image is too tall for its label to be written horizontally.

    A line with a baseline is horizontal, however tall. So is perhaps one that its corners turned.
    """
    ratios = dataset.column("height") / np.maximum(dataset.column("width"), 1)
    tall = np.flatnonzero(ratios >= ROTATION_RATIOS[0])
    tall = tall[np.asarray(dataset.texts("orientation").is_null())[tall]]
    return tall[[_is_vertical(dataset.value("label", row), ratios[row]) for row in tall.tolist()]]


def turned_by_corners(dataset: Dataset) -> Rows:
    """Returns the rows that are turned only because of the corner at which their outline begins."""
    return np.flatnonzero(pc.equal(dataset.texts("orientation"), "by_corners").fill_null(False))


def _is_vertical(label: str, ratio: float) -> bool:
    letters = [c for c in label.strip() if not unicodedata.combining(c)]
    # Two narrow letters, such as 11, stand side by side in a fairly tall crop.
    narrow = all(unicodedata.east_asian_width(c) not in "WF" for c in letters)
    return len(letters) > 2 or (len(letters) == 2 and (ratio >= 2 or not narrow))


def _best_rotation_ratio(dataset: Dataset) -> float | None:
    """Returns the ratio that rotates the most vertical lines and the fewest upright crops.

    Returns None if no ratio rotates more vertical lines than upright crops.
    """
    heights, widths = dataset.column("height"), dataset.column("width")
    gains = np.full(len(dataset), -1)
    gains[vertical_lines(dataset)] = 1
    total_gains = {r: gains[should_rotate(heights, widths, r)].sum() for r in ROTATION_RATIOS}
    best = max(ROTATION_RATIOS, key=total_gains.__getitem__)
    return best if total_gains[best] > 0 else None
