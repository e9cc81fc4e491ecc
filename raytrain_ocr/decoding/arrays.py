"""The few operations that NumPy and PyTorch spell differently.

With them, one decoder serves both. A tensor stays on its device, and only small results leave it.
"""

import numpy as np
from numpy.typing import NDArray

from raytrain_ocr.decoding.decoded import Array


def to_host(values: Array) -> NDArray:
    return values if isinstance(values, np.ndarray) else values.cpu().numpy()


def softmax(logits: Array) -> Array:
    """Returns float32 probabilities over the last dimension."""
    if not isinstance(logits, np.ndarray):
        return logits.detach().float().softmax(-1)
    with np.errstate(invalid="ignore"):  # A diverged model gives NaN, as it does in PyTorch.
        values = logits - logits.max(-1, keepdims=True)
        np.exp(values, out=values)
        values /= values.sum(-1, keepdims=True)
    return values


def top_k(probabilities: Array, k: int) -> tuple[NDArray[np.float64], NDArray[np.int64]]:
    """Returns the k largest probabilities of the last dimension and their indices, best first."""
    if not isinstance(probabilities, np.ndarray):
        values, indices = probabilities.topk(k)
        return to_host(values).astype(np.float64), to_host(indices)
    # For so small a k, repeating `argmax` is several times faster than `argpartition`.
    left = probabilities.reshape(-1, probabilities.shape[-1]).copy()
    rows, indices = np.arange(len(left)), np.zeros((len(left), k), np.int64)
    for rank in range(k):
        indices[:, rank] = left.argmax(1)
        left[rows, indices[:, rank]] = -1
    indices = indices.reshape(*probabilities.shape[:-1], k)
    return np.take_along_axis(probabilities, indices, -1).astype(np.float64), indices
