"""Measures how far a confidence can be trusted, and how many lines it lets pass unseen."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from raytrain_ocr.metrics import Interval, share_interval

BINS = 10


def calibration_error(confidences: NDArray[np.floating], correct: NDArray[np.bool_]) -> float:
    """Returns the expected calibration error (Guo et al., 2017: https://arxiv.org/abs/1706.04599).

    It is the mean gap between confidence and accuracy, in BINS ranges of equal width.
    """
    bins = np.minimum(confidences * BINS, BINS - 1).astype(int)
    return float(np.abs(np.bincount(bins, confidences - correct)).sum() / len(correct))


class Acceptance(NamedTuple):
    """The lines whose confidence is at least `threshold`."""

    threshold: float | None  # None if no threshold keeps the errors low enough.
    accepted: int
    wrong: int
    total: int

    def scores(self) -> dict[str, float]:
        scores = {"accepted_share": self.accepted / self.total}
        if self.threshold is None:
            return scores
        return scores | {
            "accepted_from": self.threshold,
            "accepted_error": self.wrong / self.accepted,
        }

    def intervals(self) -> dict[str, Interval]:
        return (
            {"accepted_error": share_interval(self.wrong, self.accepted)} if self.accepted else {}
        )


def acceptance(
    confidences: NDArray[np.floating], correct: NDArray[np.bool_], max_error: float, total: int
) -> Acceptance:
    """Finds the lowest threshold above which at most `max_error` of the lines are wrong.

    `total` also counts the unreadable images, which are never accepted.
    """
    # A threshold has the four decimals that are printed, and cannot divide equal confidences.
    steps, index = np.unique(-np.floor(confidences.astype(float) * 1e4), return_inverse=True)
    accepted, wrong = np.bincount(index).cumsum(), np.bincount(index, ~correct).cumsum()
    if not len(allowed := np.flatnonzero(wrong <= max_error * accepted)):
        return Acceptance(None, 0, 0, total)
    last = allowed[-1]
    return Acceptance(abs(float(steps[last])) / 1e4, int(accepted[last]), int(wrong[last]), total)
