"""The paired test, against SciPy's exact tests and against simulated models."""

import runpy

import numpy as np
import pytest
from scipy import stats
from support import ROOT

from raytrain_ocr.evaluation.significance import ErrorRate, paired_difference

SIMULATION = runpy.run_path(str(ROOT / "benchmarks/significance.py"))


def accuracy_changes(gained, lost, same):
    return np.repeat([1, -1, 0], [gained, lost, same])


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    "counts", [(1, 0, 0), (5, 0, 9), (6, 0, 0), (3, 12, 99), (4, 4, 0), (300, 200, 10**5)]
)
def test_accuracy_gets_mcnemars_exact_test_and_an_interval_that_agrees(counts):
    found = paired_difference(accuracy_changes(*counts))
    assert found.p_value == pytest.approx(stats.binomtest(counts[0], sum(counts[:2])).pvalue)
    low, high = found.interval
    assert -1 <= low <= found.value <= high <= 1
    assert found.is_real == (not low <= 0 <= high)


def test_without_a_differing_line_the_interval_is_clopper_and_pearsons():
    most = stats.binomtest(0, 200).proportion_ci().high
    assert paired_difference(np.zeros(200)) == (0, pytest.approx((-most, most)), 1)


def test_the_interval_is_that_of_drawn_weights():
    rng = np.random.default_rng(0)
    changes, sizes = np.append(rng.integers(-3, 5, 40), [-9, 9]), rng.integers(10, 30, 42)
    weights = rng.dirichlet(np.ones(43), 100_000)
    ends = [
        np.quantile(weights @ [*changes, imagined] / (weights @ [*sizes, sizes.mean()]), share)
        for imagined, share in [(-9, 0.025), (9, 0.975)]
    ]
    assert paired_difference(changes, sizes).interval == pytest.approx(ends, abs=0.001)


def test_the_interval_holds_a_difference_above_one():
    found = paired_difference([30, 50, 40, 35, 45, 60])
    assert 0 < found.interval[0] < found.value < found.interval[1]


def test_copies_add_no_evidence():
    changes = accuracy_changes(7, 2, 20)
    copied = paired_difference(np.tile(changes, 10), groups=np.tile(np.arange(29), 10))
    assert copied.interval == pytest.approx(paired_difference(changes).interval)
    assert paired_difference(np.tile(changes, 10)).is_real and not copied.is_real


@pytest.mark.slow
def test_equal_models_on_pages_are_rarely_called_different():
    case = SIMULATION["Case"]("", "cer", 600, 0.3, 0.3, 0.8, page=20)
    shares = SIMULATION["measure"](case, 120)
    assert shares["false positives"] <= 0.05 < 0.15 < shares["t-test's false positives"]
    assert shares["coverage"] >= 0.95
    assert shares["power"] > 0.9


@pytest.mark.parametrize(
    ("metric", "page", "pages", "likeness"),
    [("accuracy", 10, 6, 1), ("accuracy", 30, 30, 0.8), ("cer", 100, 12, 0.6)],
)
def test_equal_models_on_crops_without_page_names_are_rarely_called_different(
    metric, page, pages, likeness
):
    case = SIMULATION["Case"]("", metric, page * pages, 0.3, 0.3, 0, page, likeness=likeness)
    assert SIMULATION["called_different"](case, 0, 150) <= 1 / 15


def test_a_clear_gain_on_independent_lines_is_still_found():
    case = SIMULATION["Case"]("", "accuracy", 2500, 0.5, 0.5, 0.2)
    assert SIMULATION["called_different"](case, case.gain, 50) > 0.85


@pytest.mark.parametrize(
    ("errors", "lines", "least_accepted"),
    [
        ("rare pages, 30% wrong", 120, 0),
        ("rare pages, 30% wrong", 600, 0),
        ("pages differ", 2500, 0.7),
    ],
)
def test_a_threshold_keeps_its_error_rate_on_new_lines(errors, lines, least_accepted):
    failed, accepted, _ = SIMULATION["thresholds"](errors, lines, 30, 0.05, 40)
    assert failed <= 1 / 20 and accepted >= least_accepted


@pytest.mark.parametrize("errors", [[0] * 8, [0, 9, 0, 1, 0, 0, 2, 0], [30] * 8])
def test_the_bound_on_an_error_rate_is_wider_than_that_of_independent_lines(errors):
    rate = ErrorRate(np.array(errors, float), np.full(8, 30.0), unseen=5)
    low, high = rate.interval()
    independent = stats.binomtest(sum(errors), 240).proportion_ci()
    assert low <= independent.low and independent.high <= high <= 1
    assert rate.is_surely_below(high + 1e-6) and not rate.is_surely_below(high - 1e-6)
