"""Which samples make up step n. The answer depends on the seed and n alone."""

import math
from functools import lru_cache

import numpy as np
from numpy.typing import NDArray

from raytrain_ocr.data.dataset import Rows


class Sampler:
    """An epoch shows each row once. A batch comes from one bucket.

    A bucket is cut into equal batches of at most `batch_size`, so that it has one shape and no
    step rests on a last few samples.
    """

    def __init__(self, rows: Rows, buckets: NDArray[np.int16], batch_size: int, seed: int) -> None:
        self.seed = seed
        self.members = {int(b): rows[buckets[rows] == b] for b in np.unique(buckets[rows])}
        self._batches = {b: math.ceil(len(rows) / batch_size) for b, rows in self.members.items()}
        self.steps_per_epoch = sum(self._batches.values())
        self._epoch = lru_cache(maxsize=2)(self._shuffle)

    def batch_size(self, bucket: int) -> int:
        return math.ceil(len(self.members[bucket]) / self._batches[bucket])

    def batch(self, step: int) -> tuple[int, Rows]:
        """The bucket and rows of a step, counted from 0."""
        epoch, position = divmod(step, self.steps_per_epoch)
        return self._epoch(epoch)[position]

    def _shuffle(self, epoch: int) -> list[tuple[int, Rows]]:
        chance = np.random.default_rng([self.seed, 0, epoch])
        batches = [
            (bucket, batch)
            for bucket, rows in self.members.items()
            for batch in np.array_split(chance.permutation(rows), self._batches[bucket])
        ]
        return [batches[index] for index in chance.permutation(len(batches))]
