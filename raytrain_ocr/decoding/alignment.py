"""Aligns known texts with CTC's frames, for their probabilities and the places of their tokens.

Graves et al., 2006: https://doi.org/10.1145/1143844.1143891

This is NumPy and not Numba, whose import would take longer than predicting a few hundred lines.
"""

import numpy as np
from numpy.typing import NDArray

from raytrain_ocr.decoding.arrays import to_host
from raytrain_ocr.decoding.decoded import Array
from raytrain_ocr.text.vocab import BLANK

_TINY = 1e-300


class Lattice:
    """The states of each text: its tokens, with a blank before, between and after them.

    Args:
        probabilities: (batch, frames, classes).
        texts: The class ids of each text.
        lines: The index in the batch of each text.
    """

    def __init__(self, probabilities: Array, texts: list[list[int]], lines: list[int]) -> None:
        self._lengths = np.array([len(ids) for ids in texts])
        states = np.full((2 * self._lengths.max() + 1, len(texts)), BLANK)
        for index, ids in enumerate(texts):
            states[1 : 2 * len(ids) : 2, index] = ids
        emitted = to_host(probabilities.swapaxes(1, 2)[np.array(lines), states])
        self._emissions = np.ascontiguousarray(emitted.transpose(2, 0, 1), np.float64)
        # A path may skip the blank between two different tokens.
        self._may_skip = np.zeros(states.shape)  # (states, texts)
        self._may_skip[2:] = states[2:] != states[:-2]

    def probabilities(self) -> list[float]:
        """Returns each text's probability, summed over all its alignments."""
        # Two rows of zeros stand before the first state.
        padded = np.zeros((len(self._may_skip) + 2, len(self._lengths)))
        here, one_back, two_back = padded[2:], padded[1:-1], padded[:-2]
        here[0] = 1
        for emission in self._emissions:
            np.multiply(here + one_back + two_back * self._may_skip, emission, out=here)
        ends = 2 * self._lengths, np.arange(len(self._lengths))
        return list(np.fmax(here[ends] + one_back[ends], 0).clip(max=1).tolist())

    def tokens(self) -> list[tuple[list[float], list[float]]]:
        """Returns the probabilities of each text's tokens, and their positions from 0 to 1."""
        emissions, paths = np.fmax(self._emissions, _TINY), self._best_paths()
        return [
            _describe_tokens(emissions[:, : 2 * length + 1, index], paths[:, index])
            for index, length in enumerate(self._lengths.tolist())
        ]

    def _best_paths(self) -> NDArray[np.int64]:
        """Returns the states of each text's likeliest alignment, (frames, texts), by Viterbi."""
        scores = np.log(np.fmax(self._emissions, _TINY))
        skip_costs = np.where(self._may_skip, 0, -np.inf)
        padded = np.full((len(skip_costs) + 2, len(self._lengths)), -np.inf)
        here, one_back, two_back = padded[2:], padded[1:-1], padded[:-2]
        here[0], moves = 0, np.zeros(scores.shape, np.int8)
        for move, score in zip(moves, scores, strict=True):
            stay_or_step, skip = np.maximum(here, one_back), two_back + skip_costs
            move[:] = np.where(skip > stay_or_step, 2, one_back > here)
            np.add(np.maximum(stay_or_step, skip), score, out=here)
        ends, texts = 2 * self._lengths, np.arange(len(self._lengths))
        path = [ends - (one_back[ends, texts] > here[ends, texts])]
        for move in moves[:0:-1]:
            path.append(path[-1] - move[path[-1], texts])
        return np.array(path[::-1])


def _describe_tokens(
    emissions: NDArray[np.float64], path: NDArray[np.int64]
) -> tuple[list[float], list[float]]:
    """Returns each token's probability and position, from (frames, states) and (frames,).

    A token's probability is the product of two. It is emitted at least once, at or next to its own
    frames. And nothing foreign is emitted there, or in the blanks before it. So a token that may
    start at either of two frames is not in doubt, and one that may be missing lowers the next.
    """
    count, frames = emissions.shape[1] // 2, np.arange(len(path))
    if not count:
        return [], []

    def by_token(states: NDArray[np.int64], values: NDArray) -> NDArray[np.float64]:
        """Sums values of the frames. A blank belongs to the next token, or else to the last."""
        tokens = np.minimum(states // 2, count - 1).ravel()
        return np.asarray(np.bincount(tokens, values.ravel(), count), np.float64)

    # Each frame may emit its own token, and that of the frame before or after it: (3, frames).
    near = np.stack([path, np.append(0, path[:-1]), np.append(path[1:], 0)])
    emitted = emissions[frames, near] * (near % 2)
    # Between two tokens of one class, whose emissions are equal, a frame must stay blank.
    emitted[1:] *= (near[1:] != path) & (emitted[1] != emitted[2])
    allowed = emissions[:, 0] + emitted.sum(0)
    missed = by_token(near, np.log(np.maximum(1 - emitted / allowed, _TINY)))
    probabilities = (1 - np.exp(missed)) * np.exp(by_token(path, np.log(allowed)))
    middles = by_token(near, emitted * (frames + 0.5)) / np.maximum(by_token(near, emitted), _TINY)
    return probabilities.clip(max=1).tolist(), (middles / len(path)).tolist()
