"""Tests whether two models differ, from their results on the same lines.

The method is the Bayesian bootstrap (Rubin, 1981), which gives each group of lines a random weight.
Like the Clopper-Pearson interval, each end of the interval also counts one imagined group that
pulls that way, so few groups cannot give a narrow interval. The p-value and the interval come from
one distribution, so they always agree. For the accuracy of independent lines, the p-value is that
of McNemar's exact test. `benchmarks/significance.py` measures the other cases.
"""

from functools import cache
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

LEVEL = 0.05
FEWEST_GROUPS = 6  # Five groups that all favour one model are still chance one time in 16.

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
    above, high = _upper_end(value, changes, sizes)
    below, low = _upper_end(-value, -changes, sizes)
    return Difference(value, (-low, high), min(2 * above, 2 * below, 1.0))


def _upper_end(value: float, changes: Values, sizes: Values) -> tuple[float, float]:
    """Returns the chance that the difference is above 0, and the upper end of its interval."""
    from scipy.optimize import brentq  # It is slow to import.

    size = max(sizes.mean(), 1)
    imagined = _imagined_change(changes, size)
    # It is made large enough that the interval of a share stays within 1.
    imagined_size = max(size, imagined / max(value, 1))
    pairs = np.append(changes + 1j * sizes, imagined + 1j * imagined_size)
    pairs, counts = np.unique(pairs, return_counts=True)  # As complex numbers, pairs sort quickly.

    def chance_above(difference: float) -> float:
        return _chance_positive(pairs.real - difference * pairs.imag, counts)

    excess = cache(lambda difference: chance_above(difference) - LEVEL / 2)
    reach = 3 * np.hypot(imagined, np.linalg.norm(changes)) / (sizes.sum() + size)
    while excess(value + reach) > 0 or excess(value - reach) < 0:
        reach *= 2
    return chance_above(0), round(brentq(excess, value - reach, value + reach, xtol=1e-10), 9)


def _imagined_change(changes: Values, size: float) -> float:
    """Returns the largest change that was seen in this direction, and at least a typical one.

    With hardly any changes to judge by, it is most or all of a group of this `size`.
    """
    magnitudes = np.abs(changes[changes != 0])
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
