"""One rank's share of each step, made ready on threads ahead of need."""

import math
from collections import deque
from collections.abc import Generator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import cache
from typing import Literal, NamedTuple, TypeVar

import numpy as np
import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map

from raytrain_ocr.data.loading.augment import DRAWS
from raytrain_ocr.data.loading.batch import Images, Labels
from raytrain_ocr.data.loading.canvas import Size
from raytrain_ocr.data.loading.decoding import Decoder, decode_here, decoding_processes
from raytrain_ocr.data.loading.joining import Joiner
from raytrain_ocr.data.loading.sampler import Sampler
from raytrain_ocr.data.loading.store import ImageStore, LabelStore
from raytrain_ocr.data.storage.dataset import Rows

T = TypeVar("T")

GPU_LABEL_MULTIPLE = 32  # Labels are padded to it, so that few shapes are compiled and recorded.


class MicroBatch(NamedTuple):
    images: Images
    labels: Labels
    draws: Tensor  # (batch, DRAWS): each sample's random numbers, for augmentation


class Batch(NamedTuple):
    parts: list[MicroBatch]  # This rank's.
    samples: int  # On all ranks.
    canvas: Size

    @property
    def shapes(self) -> tuple[int, torch.Size, torch.Size]:
        """Batches that agree in these can share compiled code and a CUDA graph."""
        images, labels, _ = self.parts[0]
        return len(self.parts), images.pixels.shape, labels.ids.shape


@dataclass(frozen=True)
class Loader:
    images: ImageStore
    labels: LabelStore
    sampler: Sampler
    joiner: Joiner | None
    micro_batch_size: int
    longest_label: int
    device: torch.device
    rank: int = 0
    ranks: int = 1

    def batch(self, step: int, decoder: Decoder = decode_here) -> Batch:
        bucket, rows = self.sampler.batch(step)
        rng = np.random.default_rng([self.sampler.seed, 1, step])
        draws = rng.random((len(rows), DRAWS), np.float32)
        joined = self._joined(rows, rng.random((len(rows), 3)))
        # Over all ranks' samples, so that every rank has the same shapes at every step.
        longest = max([self.labels.lengths(rows).max(), *(len(j[2]) for j in joined.values())])
        multiple = GPU_LABEL_MULTIPLE if self.device.type == "cuda" else 1
        width = min(math.ceil(longest / multiple) * multiple, max(longest, self.longest_label))

        def micro_batch(slots: Rows) -> MicroBatch:
            taken = slots % len(rows)
            images = self.images.gather(rows[taken], decoder)
            ids, lengths = self.labels.gather(rows[taken], width), self.labels.lengths(rows[taken])
            for index in np.flatnonzero(np.isin(taken, list(joined))) if joined else ():
                pixels, extent, label = joined[taken[index]]
                images.pixels.numpy()[index], images.extents.numpy()[index] = pixels, extent
                ids[index, : len(label)], lengths[index] = label, len(label)
            weights = (slots < len(rows)).astype(np.float32)
            labels = Labels(*map(torch.from_numpy, (ids, lengths, weights)))
            return MicroBatch(images, labels, torch.from_numpy(draws[taken]))

        share = math.ceil(self.sampler.batch_size(bucket) / self.ranks)
        count = math.ceil(share / self.micro_batch_size)
        # Every micro-batch of a bucket has one shape. Spare slots repeat samples at weight 0.
        slots = np.arange(self.ranks * count * math.ceil(share / count))
        parts = [micro_batch(own) for own in slots.reshape(self.ranks, count, -1)[self.rank]]
        return Batch(_copied(parts, self.device), len(rows), self.images.image.sizes[bucket])

    def batches(self, steps: range, processes: int = 0) -> Generator[Batch]:
        """Threads put the batches together. `processes` decode the images that are not cached."""
        threads = processes + 1
        with (
            decoding_processes(processes) as decoder,
            ThreadPoolExecutor(threads, "loader") as pool,
        ):
            ahead = deque(pool.submit(self.batch, step, decoder) for step in steps[: threads + 1])
            for step in steps[threads + 1 :]:
                ahead.append(pool.submit(self.batch, step, decoder))
                yield ahead.popleft().result()
            while ahead:
                yield ahead.popleft().result()

    def _joined(self, rows: Rows, draws: np.ndarray) -> dict[int, tuple[np.ndarray, Size, list]]:
        if self.joiner is None:
            return {}
        chosen = np.flatnonzero(draws[:, 0] < self.joiner.share).tolist()
        return {i: pair for i in chosen if (pair := self.joiner.join(rows[i], draws[i, 1:]))}


def _copied(tensors: T, device: torch.device) -> T:
    """From pinned memory, on a stream of its own, so that the copy overlaps the step before."""
    if device.type != "cuda":
        return tensors
    stream = get_stream(device, "copy")
    with torch.cuda.device(device), torch.cuda.stream(stream):
        copies = tree_map(lambda t: t.pin_memory().to(device, non_blocking=True), tensors)
    stream.synchronize()  # Only this loader thread waits.
    for copy in tree_leaves(copies):  # Or its memory would be reused while the step still reads it.
        copy.record_stream(get_stream(device, "step"))
    return copies


@cache
def get_stream(device: torch.device, purpose: Literal["copy", "step"]) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)
