"""Tests whether two models differ on the same lines, and bounds an error rate.

The method is the Bayesian bootstrap (Rubin, 1981), which gives each group of lines a random weight.
Like the Clopper-Pearson interval, each end of the interval also counts one imagined group that
pulls that way, so few groups cannot give a narrow interval. The p-value and the interval come from
one distribution, so they always agree. For the accuracy of independent lines, the p-value is that
of McNemar's exact test. `benchmarks/significance.py` measures the other cases.
"""

from collections.abc import Callable
from functools import cache
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

LEVEL = 0.05
FEWEST_GROUPS = 6  # Five groups that all favour one model are still chance one time in 16.
# Lines whose pages are unknown are tested in runs of neighbours. More runs would find smaller
# differences, but a few large pages would then pass for many. These come from the benchmark.
FEWEST_RUNS, MOST_RUNS, LINES_PER_RUN = 8, 20, 150

Values = NDArray[Any]


class Difference(NamedTuple):
    """The second model's score minus the first's."""

    value: float
    interval: tuple[float, float]  # The ends of its 95% confidence interval.
    p_value: float

    @property
    def is_real(self) -> bool:
        """Whether chance is an unlikely cause. Then the interval does not hold 0."""
        return self.p_value < LEVEL

    @property
    def margin(self) -> float:
        """About the smallest difference that these lines can show: half of the interval."""
        return (self.interval[1] - self.interval[0]) / 2


class Groups(NamedTuple):
    """Says which lines are not independent of each other."""

    numbers: NDArray[np.intp]  # One for each line, rising in the order in which the groups begin.
    are_pages: bool  # If not, they join only copies, and neighbours may still share a page.

    def take(self, rows: Values) -> "Groups":
        return self._replace(numbers=self.numbers[rows])

    def for_test(self, counts: Values, sizes: Values) -> NDArray[np.intp]:
        """Returns each line's group, from 0, for a test of `sum(counts) / sum(sizes)`.

        Runs of neighbours stand in for pages that are not known. As in the method of batch means,
        there are few of them, and fewer if neighbours are alike over long stretches.
        """
        distinct, members = np.unique(self.numbers, return_inverse=True)
        if self.are_pages:
            return members
        residuals = counts - sizes * counts.sum() / max(sizes.sum(), 1)
        runs = min(max(len(distinct) // LINES_PER_RUN, FEWEST_RUNS), MOST_RUNS)
        for parts in (12, 24, 48):
            sums = np.bincount(members * parts // len(distinct), residuals)
            correlation = sums[1:] @ sums[:-1] / max(float(sums @ sums), 1e-9) + 1 / parts
            if parts <= len(distinct) and correlation > 2 / np.sqrt(parts):  # Two standard errors.
                runs = min(runs, max(parts // 4, FEWEST_GROUPS))
        return members * min(runs, len(distinct)) // len(distinct)


def paired_difference(
    changes: ArrayLike, sizes: ArrayLike | None = None, groups: ArrayLike | None = None
) -> Difference:
    """Tests the difference `sum(changes) / sum(sizes)`. Each argument has one entry for each line.

    Args:
        changes: The second model's count minus the first's. For accuracy that is 1, 0 or -1, and
            for the character error rate it is the difference in edits.
        sizes: What the counts are divided by, such as the label's length. By default, 1.
        groups: Equal for lines that are not independent, such as those of one page.
    """
    changes = np.asarray(changes, float)
    sizes = np.ones(len(changes)) if sizes is None else np.asarray(sizes, float)
    if groups is not None:
        members = np.unique(np.asarray(groups), return_inverse=True)[1]
        changes, sizes = np.bincount(members, changes), np.bincount(members, sizes)
    value = float(changes.sum() / max(sizes.sum(), 1))
    ends = [
        sign * _upper_end(sign * changes, sizes, _imagined_change(sign * changes, sizes))
        for sign in (-1, 1)
    ]
    return Difference(value, (ends[0], ends[1]), p_value(changes, sizes))


def p_value(changes: Values, sizes: Values) -> float:
    """Returns that of `paired_difference`, from the sums of each group."""
    chances = (_chance_above(c, sizes, _imagined_change(c, sizes))(0) for c in (changes, -changes))
    return min(2 * min(chances), 1.0)


class ErrorRate(NamedTuple):
    """The wrong lines and all lines of each group."""

    errors: Values
    sizes: Values
    unseen: float  # The fewest errors that the imagined group has.

    def interval(self) -> tuple[float, float]:
        """Returns the ends of its 95% confidence interval."""
        errors, sizes, unseen = self
        low = -_upper_end(-errors, sizes, 0) if errors.any() else 0.0
        return max(0.0, low), _upper_end(errors, sizes, max(errors.max(), unseen))

    def is_surely_below(self, rate: float) -> bool:
        """Returns whether the interval ends below `rate`, in a fraction of the time."""
        errors, sizes, unseen = self
        return _chance_above(errors, sizes, max(errors.max(), unseen))(rate) < LEVEL / 2


def _upper_end(changes: Values, sizes: Values, imagined: float) -> float:
    """Returns the upper end of the interval of `sum(changes) / sum(sizes)`."""
    from scipy.optimize import brentq  # It is slow to import.

    chance_above = _chance_above(changes, sizes, imagined)
    excess = cache(lambda end: chance_above(end) - LEVEL / 2)
    value = changes.sum() / max(sizes.sum(), 1)
    reach = 3 * np.hypot(imagined, np.linalg.norm(changes)) / (sizes.sum() + max(sizes.mean(), 1))
    while excess(value + reach) > 0 or excess(value - reach) < 0:
        reach *= 2
    return round(float(brentq(excess, value - reach, value + reach, xtol=1e-10)), 9)


def _chance_above(changes: Values, sizes: Values, imagined: float) -> Callable[[float], float]:
    """Returns the chance that the true ratio is above a number, with one `imagined` group more."""
    # That group is made large enough that the interval of a share stays within 1.
    size = max(sizes.mean(), 1, imagined / max(changes.sum() / max(sizes.sum(), 1), 1))
    pairs = np.append(changes + 1j * sizes, imagined + 1j * size)
    pairs, counts = np.unique(pairs, return_counts=True)  # As complex numbers, pairs sort quickly.
    return lambda ratio: _chance_positive(pairs.real - ratio * pairs.imag, counts)


def _imagined_change(changes: Values, sizes: Values) -> float:
    """Returns the largest change that was seen in this direction, and at least a typical one.

    With hardly any changes to judge by, it is most or all of an average group.
    """
    size, magnitudes = max(sizes.mean(), 1), np.abs(changes[changes != 0])
    typical = np.average(magnitudes, weights=magnitudes) if len(magnitudes) else 0
    unseen = size if len(changes) < FEWEST_GROUPS else size / (len(magnitudes) + 1) ** 2
    return float(max(changes.max(), typical, unseen))


def _chance_positive(terms: Values, counts: NDArray[np.intp]) -> float:
    """Returns the chance that a sum of terms with independent exponential weights is above 0.

    Each term occurs `counts` times. Drawing weights would be slower and would add noise, so this
    inverts the sum's moment generating function, along a line through its saddle point.
    """
    from scipy.integrate import quad
    from scipy.optimize import brentq

    if terms.max() <= 0 or terms.min() >= 0:
        return float(terms.max() > 0)
    if counts @ terms > 0:  # The integral is precise for the smaller tail.
        return 1 - _chance_positive(-terms, counts)
    terms = terms / terms.max()
    saddle = brentq(lambda t: counts @ (terms / (1 - t * terms)) - 1 / t, 1e-300, 1 - 1e-15)
    slopes = np.append(terms / (1 - saddle * terms), -1 / saddle)
    powers = np.append(counts, 1.0)
    width = 1 / np.sqrt(powers @ slopes**2)

    def integrand(height: float) -> float:
        x = height * width * slopes
        return float(np.exp(-powers @ np.log1p(x * x) / 2) * np.cos(powers @ np.arctan(x)))

    peak = np.exp(-counts @ np.log1p(-saddle * terms)) / saddle
    return float(peak * width * quad(integrand, 0, np.inf, epsrel=1e-5, limit=5000)[0] / np.pi)
