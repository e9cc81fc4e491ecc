"""Which samples make up step n. The answer depends on the seed and n alone."""

import math
from collections import defaultdict
from functools import lru_cache

import numpy as np
from numpy.typing import NDArray

from raytrain_ocr.data.storage.dataset import Rows


class Sampler:
    """An epoch shows each row as often as its weight says. A batch comes from one bucket.

    A bucket is cut into equal batches of at most `batch_size`, so that it has one shape and no
    step rests on a last few samples.
    """

    def __init__(
        self,
        rows: Rows,
        buckets: NDArray[np.int16],
        weights: NDArray[np.float32],
        batch_size: int,
        seed: int,
    ) -> None:
        self.seed = seed
        # By bucket: the rows of each weight, and how many of them an epoch shows.
        self._groups: dict[int, list[tuple[Rows, int]]] = defaultdict(list)
        for weight in np.unique(weights[rows]):
            alike = rows[weights[rows] == weight]
            for bucket in np.unique(buckets[alike]):
                group = alike[buckets[alike] == bucket]
                self._groups[int(bucket)].append((group, max(round(len(group) * float(weight)), 1)))
        self._shown = {b: sum(count for _, count in groups) for b, groups in self._groups.items()}
        self._batches = {b: math.ceil(shown / batch_size) for b, shown in self._shown.items()}
        self.steps_per_epoch = sum(self._batches.values())
        self._epoch = lru_cache(maxsize=2)(self._shuffle)

    def batch_size(self, bucket: int) -> int:
        return math.ceil(self._shown[bucket] / self._batches[bucket])

    def batch(self, step: int) -> tuple[int, Rows]:
        """The bucket and rows of a step, counted from 0."""
        epoch, position = divmod(step, self.steps_per_epoch)
        return self._epoch(epoch)[position]

    def _shuffle(self, epoch: int) -> list[tuple[int, Rows]]:
        rng = np.random.default_rng([self.seed, 0, epoch])
        batches = []
        for bucket, groups in self._groups.items():
            shown = np.concatenate([np.resize(rng.permutation(g), count) for g, count in groups])
            if len(groups) > 1:
                rng.shuffle(shown)
            batches += [(bucket, rows) for rows in np.array_split(shown, self._batches[bucket])]
        return [batches[index] for index in rng.permutation(len(batches))]
