"""Measures how far a confidence can be trusted, and how many lines it lets pass unseen."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from raytrain_ocr.evaluation.significance import ErrorRate, Groups
from raytrain_ocr.text.metrics import Interval

BINS = 10
_SHARES_REJECTED = np.arange(50) / 50  # The thresholds that are tried.
# A page on which a model is sure and wrong is rare, so the lines at hand may lack one. The interval
# of an error rate always counts one with at least so many errors.
UNSEEN_ERRORS = 5


def calibration_error(confidences: NDArray[np.floating], correct: NDArray[np.bool_]) -> float:
    """Returns the expected calibration error (Guo et al., 2017: https://arxiv.org/abs/1706.04599).

    It is the mean gap between confidence and accuracy, in BINS ranges of equal width.
    """
    bins = np.minimum(confidences * BINS, BINS - 1).astype(int)
    return float(np.abs(np.bincount(bins, confidences - correct)).sum() / len(correct))


class Acceptance(NamedTuple):
    """The lines whose confidence is at least `threshold`."""

    threshold: float | None  # None if these lines cannot show that any threshold is safe.
    accepted: int
    wrong: int
    total: int
    lines_needed: int | None = None  # About how many lines could, if these are too few.
    error_rate: ErrorRate | None = None

    def scores(self) -> dict[str, float]:
        scores = {"accepted_share": self.accepted / max(self.total, 1)}
        if self.threshold is None:
            return scores | ({"lines_needed": self.lines_needed} if self.lines_needed else {})
        return scores | {
            "accepted_from": self.threshold,
            "accepted_error": self.wrong / self.accepted,
        }

    def intervals(self) -> dict[str, Interval]:
        return {"accepted_error": self.error_rate.interval()} if self.error_rate else {}


def acceptance(
    confidences: NDArray[np.floating],
    correct: NDArray[np.bool_],
    max_error: float,
    total: int,
    groups: Groups | None = None,
) -> Acceptance:
    """Finds the lowest threshold that keeps the error rate of new lines within `max_error`.

    The whole 95% interval of the error rate must be within it. That end fails one time in 40,
    which leaves room for trying many thresholds. `benchmarks/significance.py` measures the result.

    Args:
        total: Also counts the unreadable images, which are never accepted.
        groups: By default, the lines are different images, whose pages are not known.
    """
    if not len(correct) or not max_error:
        return Acceptance(None, 0, 0, total)
    groups = groups or Groups(np.arange(len(correct)), are_pages=False)
    members = groups.for_test(~correct, np.ones(len(correct)))
    # The rejected lines hold most of the errors, so they show best how much worse a page can be.
    rates = np.bincount(members, ~correct) / np.bincount(members)
    worse = rates.max() / rates.mean() if rates.any() else 1
    # A threshold has the four decimals that are printed.
    steps = np.floor(confidences.astype(float) * 1e4) / 1e4
    needed = []
    for threshold in np.unique(np.quantile(steps, _SHARES_REJECTED, method="lower")):
        accepted = steps >= threshold
        wrong = accepted & ~correct
        if (rate := wrong.sum() / accepted.sum()) >= max_error:
            continue
        sizes = np.bincount(members, accepted)
        unseen = max(UNSEEN_ERRORS, min(worse * max_error, 1) * sizes.mean())
        found = ErrorRate(np.bincount(members, wrong), sizes, unseen)
        if found.is_surely_below(max_error):
            counts = int(accepted.sum()), int(wrong.sum())
            return Acceptance(float(threshold), *counts, total, error_rate=found)
        needed.append(_lines_to_show(rate, max_error) * total / accepted.sum())
    if not needed and total >= _lines_to_show(0, max_error):
        return Acceptance(None, 0, 0, total)
    # The estimate takes the lines for independent, so it can be less than has just failed.
    lines = max(min(needed, default=_lines_to_show(0, max_error)), 1.5 * total)
    return Acceptance(None, 0, 0, total, int(float(f"{lines:.2g}")))


def _lines_to_show(rate: float, max_error: float) -> float:
    """Returns about how many lines with this error rate have an interval within `max_error`."""
    room = max_error - rate
    return 4.5 * UNSEEN_ERRORS / room + 5 * rate * (1 - rate) / room**2
