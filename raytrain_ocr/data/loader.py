"""One rank's share of each step, made ready on threads ahead of need."""

import math
from collections import deque
from collections.abc import Generator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from raytrain_ocr.data.augment import DRAWS
from raytrain_ocr.data.batch import Images, ImageStore, Labels, to_device
from raytrain_ocr.data.canvas import Size
from raytrain_ocr.data.dataset import Rows
from raytrain_ocr.data.sampler import Sampler
from raytrain_ocr.vocab import Vocabulary


class MicroBatch(NamedTuple):
    images: Images
    labels: Labels
    draws: Tensor  # (batch, DRAWS): each sample's random numbers, for augmentation


class Batch(NamedTuple):
    parts: list[MicroBatch]  # This rank's.
    samples: int  # On all ranks.
    canvas: Size


@dataclass(frozen=True)
class Loader:
    store: ImageStore
    sampler: Sampler
    vocab: Vocabulary
    micro_batch_size: int
    device: torch.device
    rank: int = 0
    ranks: int = 1

    def batch(self, step: int) -> Batch:
        bucket, rows = self.sampler.batch(step)
        draws = np.random.default_rng([self.sampler.seed, 1, step]).random((len(rows), DRAWS))
        share = math.ceil(self.sampler.batch_size(bucket) / self.ranks)
        count = math.ceil(share / self.micro_batch_size)
        # Every micro-batch of a bucket has one shape. Spare slots repeat samples at weight 0.
        slots = np.arange(self.ranks * count * math.ceil(share / count))
        parts = [
            self.micro_batch(rows[part % len(rows)], part < len(rows), draws[part % len(rows)])
            for part in slots.reshape(self.ranks, count, -1)[self.rank]
        ]
        return Batch(parts, len(rows), self.store.image.sizes[bucket])

    def micro_batch(self, rows: Rows, counted: np.ndarray, draws: np.ndarray) -> MicroBatch:
        encoded = [self.vocab.encode(self.store.dataset.value("label", row)) for row in rows]
        return MicroBatch(
            self.store.gather(rows).to(self.device),
            Labels.of(encoded, counted.tolist()).to(self.device),
            to_device(torch.from_numpy(draws).float(), self.device),
        )

    def batches(self, steps: range, threads: int) -> Generator[Batch]:
        """Threads, not processes: no shared memory to run out of, and no child to lose."""
        with ThreadPoolExecutor(threads, "loader") as pool:
            ahead = deque(pool.submit(self.batch, step) for step in steps[: threads + 1])
            for step in steps[threads + 1 :]:
                ahead.append(pool.submit(self.batch, step))
                yield ahead.popleft().result()
            while ahead:
                yield ahead.popleft().result()
