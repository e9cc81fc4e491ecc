"""Measures how far a confidence can be trusted, and how many lines it lets pass unseen."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from raytrain_ocr.metrics import Interval
from raytrain_ocr.significance import UNSEEN_ERRORS, Groups, Values, error_interval, is_surely_below

BINS = 10
_SHARES_REJECTED = np.arange(50) / 50  # The thresholds that are tried.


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
    by_group: tuple[Values, Values] | None = None  # The wrong and the accepted lines of each.

    def scores(self) -> dict[str, float]:
        scores = {"accepted_share": self.accepted / max(self.total, 1)}
        if self.threshold is None:
            return scores | ({"lines_needed": self.lines_needed} if self.lines_needed else {})
        return scores | {
            "accepted_from": self.threshold,
            "accepted_error": self.wrong / self.accepted,
        }

    def intervals(self) -> dict[str, Interval]:
        return {"accepted_error": error_interval(*self.by_group)} if self.by_group else {}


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
    # A threshold has the four decimals that are printed.
    steps = np.floor(confidences.astype(float) * 1e4) / 1e4
    needed = []
    for threshold in np.unique(np.quantile(steps, _SHARES_REJECTED, method="lower")):
        accepted = steps >= threshold
        wrong = accepted & ~correct
        if (rate := wrong.sum() / accepted.sum()) >= max_error:
            continue
        members = groups.for_test(wrong, accepted)
        errors, sizes = np.bincount(members, wrong), np.bincount(members, accepted)
        if is_surely_below(max_error, errors, sizes):
            found = float(threshold), int(sizes.sum()), int(errors.sum())
            return Acceptance(*found, total, by_group=(errors, sizes))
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
