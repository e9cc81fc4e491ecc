"""Chooses the samples of step n. The choice depends only on the seed and n."""

import math
from collections import defaultdict
from functools import lru_cache
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from raytrain_ocr.data.storage.dataset import Rows


class BatchRows(NamedTuple):
    """The samples of one step, over all ranks."""

    bucket: int  # An index into `ImageConfig.sizes`.
    rows: Rows  # (samples,): indices into the dataset


class _Group(NamedTuple):
    """The rows that share a bucket and a weight."""

    rows: Rows
    per_epoch: int  # The number of rows times their weight, and at least 1.


class Sampler:
    """A weighted, shuffled batch sampler in which each batch comes from one size bucket.

    A bucket is split into batches of equal size, give or take one sample. So a bucket needs only
    one tensor shape, and no step is computed from a small remainder.

    Args:
        rows: (usable samples,) The dataset rows to train on.
        buckets: (len(dataset),) The size bucket of every row.
        weights: (len(dataset),) How many times an epoch shows each row. It may be a fraction.
        batch_size: The most samples in a step, over all ranks.
        seed: Decides the order of every epoch.
    """

    def __init__(
        self,
        rows: Rows,
        buckets: NDArray[np.int16],
        weights: NDArray[np.float32],
        batch_size: int,
        seed: int,
    ) -> None:
        self.seed, self.most_per_step = seed, batch_size
        # The next three dictionaries are keyed by bucket.
        self._groups: dict[int, list[_Group]] = defaultdict(list)
        for weight in np.unique(weights[rows]):
            same_weight = rows[weights[rows] == weight]
            for bucket in np.unique(buckets[same_weight]):
                members = same_weight[buckets[same_weight] == bucket]
                per_epoch = max(round(len(members) * float(weight)), 1)
                self._groups[int(bucket)].append(_Group(members, per_epoch))
        self._num_samples = {
            bucket: sum(group.per_epoch for group in groups)
            for bucket, groups in self._groups.items()
        }
        self._num_batches = {
            bucket: math.ceil(count / batch_size) for bucket, count in self._num_samples.items()
        }
        self.steps_per_epoch = sum(self._num_batches.values())
        # Two epochs are kept, because prefetching crosses the boundary between them.
        self._epoch_batches = lru_cache(maxsize=2)(self._shuffle_epoch)

    def batch(self, step: int) -> BatchRows:
        """Returns the bucket and the rows of a step, counted from 0."""
        epoch, position = divmod(step, self.steps_per_epoch)
        return self._epoch_batches(epoch)[position]

    def batch_size(self, bucket: int) -> int:
        """Returns the size of the bucket's largest batch."""
        return math.ceil(self._num_samples[bucket] / self._num_batches[bucket])

    def _shuffle_epoch(self, epoch: int) -> list[BatchRows]:
        """Returns all batches of an epoch, in the order of its steps."""
        rng = np.random.default_rng([self.seed, 0, epoch])
        batches = []
        for bucket, groups in self._groups.items():
            # `np.resize` repeats the rows for a weight above 1, and truncates them below 1.
            rows = np.concatenate([np.resize(rng.permutation(g.rows), g.per_epoch) for g in groups])
            if len(groups) > 1:
                rng.shuffle(rows)
            for part in np.array_split(rows, self._num_batches[bucket]):
                batches.append(BatchRows(bucket, part))
        return [batches[index] for index in rng.permutation(len(batches))]
