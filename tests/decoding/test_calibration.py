"""The calibrated confidence."""

import numpy as np
import pytest
from scipy.optimize import minimize
from scipy.special import expit

from raytrain_ocr.decoding import calibration
from raytrain_ocr.decoding.calibration import Calibration, features
from raytrain_ocr.decoding.decoded import Decoded
from raytrain_ocr.evaluation.reliability import calibration_error

TRUTHS = {
    "too sure": lambda p: 0.85 * p**3,
    "too modest": lambda p: p**0.1,
    "right already": lambda p: p,
}


def simulated(truth, count, seed):
    rng = np.random.default_rng(seed)
    probabilities = rng.beta(1.5, 0.4, count)
    lines = [Decoded("x" * rng.integers(1, 30), p) for p in probabilities]
    return lines, rng.random(count) < TRUTHS[truth](probabilities)


@pytest.mark.parametrize("truth", TRUTHS)
def test_confidences_come_true_on_other_lines(truth):
    lines, correct = simulated(truth, 2500, seed=0)
    fitted = Calibration.fit(features(lines), correct)
    lines, correct = simulated(truth, 20_000, seed=1)
    before, after = (
        calibration_error(np.array(c(lines)), correct) for c in (Calibration(), fitted)
    )
    assert after < 0.03
    assert (before > 0.1) == (truth != "right already")


@pytest.mark.parametrize("share", [0, 0.6, 1])
def test_the_fit_is_scipys_even_if_every_line_is_right_or_wrong(share):
    rng = np.random.default_rng(0)
    x = features([Decoded("abc", p, 0.2) for p in rng.random(200) ** rng.integers(0, 60, 200)])
    y = rng.random(200) < share

    def loss(w):
        prior = calibration._PRIOR @ (w - calibration._IDENTITY) ** 2 / 2
        return np.logaddexp(0, np.where(y, -1, 1) * (x @ w)).sum() + prior

    ours, theirs = Calibration.fit(x, y).weights, minimize(loss, np.zeros(7)).x
    np.testing.assert_allclose(expit(x @ ours), expit(x @ theirs), atol=1e-3)
    assert Calibration.fit(x[::-1], y[::-1]).weights == ours


def test_a_few_lines_change_nothing_and_a_failed_prediction_stays_at_0():
    lines, correct = simulated("too modest", 500, seed=0)
    assert Calibration.fit(features(lines[:19]), correct[:19]) == Calibration()
    assert Calibration.fit(features(lines), correct)([Decoded("", 0.0)]) == [0]


def test_stored_weights_keep_their_meaning():
    """The terms are those of docs/export.md, worked out by hand."""
    line, terms = Decoded("abc", 0.995, 0.999), [-0.0050, 5.2983, 2.9957, 0.6931, 0.0040, 1.3863, 1]
    found = [Calibration(tuple(weights))([line])[0] for weights in np.eye(7)]
    assert found == pytest.approx(expit(terms), abs=2e-5)


def test_a_text_that_a_lexicon_forces_on_the_image_has_no_confidence():
    of_a_nano = Calibration((0.63, 0.65, 0.3, 0.33, 0.75, -0.01, 0.85))
    assert max(of_a_nano([Decoded("CASH", 10.0**-n, 0.99) for n in range(6, 60)])) < 0.02
