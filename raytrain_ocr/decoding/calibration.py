"""Turns a network's probability into the chance that its text is exactly right.

This is beta calibration (Kull et al., 2017: https://proceedings.mlr.press/v54/kull17a.html): a
logistic regression on log(p) and log(1 - p). It also sees the length of the text, and by how much
a search has overruled the network. Its curve may bend at p = 0.9 and at p = 0.99.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

from raytrain_ocr.decoding.decoded import Decoded
from raytrain_ocr.runs.checkpoint import CALIBRATION, Arrays, Checkpoint

MIN_LINES = 20  # With fewer, the probability is left as it is.
# Near 1, float32 probabilities are mostly rounding, which differs between devices.
_LEAST_DOUBT, _LEAST_PROBABILITY = 1e-4, 1e-30
_IDENTITY = np.array([1.0, 1, 0, 0, 0, 0, 0])  # These weights return the probability itself.
# The precision of a Gaussian prior around them. It keeps a small validation set from deciding much.
_PRIOR = np.array([3.0, 3, 3, 3, 3, 3, 0.3])


class Calibration(NamedTuple):
    weights: tuple[float, ...] = ()  # One for each column of `features`. With none, it is absent.

    @classmethod
    def fit(cls, inputs: ArrayLike, correct: ArrayLike) -> "Calibration":
        """Fits the `features` of some lines, (lines, 7), to whether each is right, (lines,)."""
        x, y = np.asarray(inputs), np.asarray(correct, float)
        if len(y) < MIN_LINES:
            return cls()
        # This finds the same weights in whatever order the ranks have gathered the lines.
        order = np.lexsort([y, *x.T])
        x, y = x[order], y[order]

        def loss(weights: NDArray) -> float:
            logits, prior = x @ weights, _PRIOR @ (weights - _IDENTITY) ** 2 / 2
            return float(np.logaddexp(0, logits).sum() - y @ logits + prior)

        # Newton's method, with a line search. SciPy's import would delay every run by 0.3 s.
        weights = np.zeros(len(_IDENTITY))
        for _ in range(20):
            p = _sigmoid(x @ weights)
            gradient = x.T @ (p - y) + _PRIOR * (weights - _IDENTITY)
            step = np.linalg.solve((x.T * p * (1 - p)) @ x + np.diag(_PRIOR), gradient)
            weights = min((weights - share * step for share in (1, 0.3, 0.03)), key=loss)
        return cls(tuple(weights.tolist()))

    @classmethod
    def from_checkpoint(cls, saved: Checkpoint) -> "Calibration":
        arrays = saved.arrays(CALIBRATION)
        return cls(tuple(arrays["weights"].tolist()) if arrays else ())

    def arrays(self) -> Arrays:
        return {"weights": np.array(self.weights)} if self.weights else {}

    def __call__(self, lines: Sequence[Decoded]) -> list[float]:
        """Returns the confidence of each line. A probability of 0, as after a NaN, stays 0."""
        probabilities = [line.probability for line in lines]
        if not self.weights or not lines:
            return probabilities
        confidences = _sigmoid(features(lines) @ np.array(self.weights))
        return list((confidences * np.sign(probabilities)).tolist())


def features(lines: Sequence[Decoded]) -> NDArray[np.float64]:
    """Returns (lines, 7). Checkpoints store their weights, so these columns must not change."""
    columns = np.array([(line.probability, line.overruled, len(line.text)) for line in lines])
    p, overruled, length = columns.reshape(-1, 3).T
    log_p = np.log(np.maximum(p, _LEAST_PROBABILITY))
    sureness = -np.log(np.maximum(1 - p, _LEAST_DOUBT))
    bends = (np.maximum(sureness - np.log(odds), 0) for odds in (10, 100))
    against = np.log(np.maximum(np.maximum(overruled, p), _LEAST_PROBABILITY)) - log_p
    # A lexicon overrules by far more than n-grams do. Unlimited, that would outweigh log(p).
    against = np.minimum(against, np.log(100))
    return np.stack([log_p, sureness, *bends, against, np.log1p(length), np.ones(len(p))], 1)


def _sigmoid(logits: NDArray) -> NDArray[np.float64]:
    return np.asarray(np.exp(-np.logaddexp(0, -logits)))
