"""Builds the training batches. Start reading at `Loader._build`.

Batch n depends only on the seed and n. So a resumed run, or a run on another number of workers,
sees the same samples with the same augmentations. The augmentations themselves are applied later,
on the device, by `augment.py`. Only those of plugins are applied here.
"""

import math
from collections import deque
from collections.abc import Callable, Generator, Hashable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import cache
from typing import Literal, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from raytrain_ocr.data.loading.augment import DRAWS
from raytrain_ocr.data.loading.batch import Images, Labels
from raytrain_ocr.data.loading.canvas import Size
from raytrain_ocr.data.loading.joining import JoinedLine, Joiner
from raytrain_ocr.data.loading.placing import Decoder, decode_in_process, decoding_processes
from raytrain_ocr.data.loading.plugin_augment import PluginAugmentations
from raytrain_ocr.data.loading.sampler import Sampler
from raytrain_ocr.data.loading.store import ImageStore, LabelStore
from raytrain_ocr.data.storage.dataset import Rows

SAMPLES_PER_REHEARSAL_LINE, REHEARSAL_LINES = 4, 4096
# Drawing a line and having the base read it costs a third of training on it, so lines are reused.
REHEARSED_TOGETHER, REHEARSAL_REPEATS = 128, 3


class MicroBatch(NamedTuple):
    """The input of one forward and backward pass."""

    images: Images  # pixels: (batch, height, width, channels); extents: (batch, 2)
    labels: Labels  # ids: (batch, length); lengths and weights: (batch,)
    # (batch, DRAWS, or more with plugins): uniform random numbers for each sample's augmentation
    draws: Tensor
    # With `model.rehearsal`: the number and the weight of each line, both (lines,).
    rehearsal: tuple[Tensor, ...] = ()

    def tensors(self) -> list[Tensor]:
        return [*self.images, *self.labels, self.draws, *self.rehearsal]

    def map(self, function: Callable[[Tensor], Tensor]) -> "MicroBatch":
        """Returns a micro-batch with `function` applied to each tensor."""
        images = Images(*map(function, self.images))
        labels = type(self.labels)(*map(function, self.labels))  # A family may have its own type.
        return MicroBatch(images, labels, function(self.draws), (*map(function, self.rehearsal),))


class Batch(NamedTuple):
    """One rank's share of one optimizer step."""

    parts: list[MicroBatch]  # This rank's micro-batches, which all have the same shapes.
    samples: int  # The number of samples in the step, over all ranks.
    canvas: Size
    rehearsed: Sequence[int] = ()  # The numbers of its rehearsal lines, for the host.

    @property
    def shapes(self) -> Hashable:
        """A key that is equal for batches that can share compiled code and a CUDA graph."""
        return len(self.parts), *(tensor.shape for tensor in self.parts[0].tensors())


@dataclass(frozen=True)
class Loader:
    """Builds the batch of any step for one rank, on that rank's device."""

    images: ImageStore
    labels: LabelStore
    sampler: Sampler
    joiner: Joiner | None  # None unless words are joined.
    micro_batch_size: int  # The most samples in a micro-batch.
    longest_labels: dict[Size, int]  # In tokens, for each canvas. No label is padded beyond it.
    label_multiple: int  # Labels are padded to a multiple of this.
    device: torch.device
    rank: int = 0
    ranks: int = 1  # The world size.
    rehearses: bool = False
    plugins: PluginAugmentations | None = None

    def batch(self, step: int) -> Batch:
        """Returns the batch of one step, counted from 0."""
        return self._with_plugins(self._build(step, decode_in_process), step)

    def _build(self, step: int, decoder: Decoder) -> Batch:
        """Builds the batch of one step. It may run on any thread.

        Args:
            step: The step's number, counted from 0.
            decoder: Decodes the images that are not in the cache.

        Returns:
            This rank's micro-batches, on `self.device`, with uint8 pixels.
        """
        # 1. Choose the samples and their random numbers. Every rank does this for the whole step,
        # so that neither the numbers nor the shapes depend on the rank.
        bucket, rows = self.sampler.batch(step)
        canvas = self.images.image.sizes[bucket]
        rng = np.random.default_rng([self.sampler.seed, 1, step])
        draws = rng.random((len(rows), DRAWS), np.float32)
        if self.plugins:
            draws = np.hstack([draws, *self.plugins.draws(step, len(rows))])
        joined = self.joiner.join_some(rows, rng) if self.joiner else {}
        label_length = self._padded_label_length(rows, joined, canvas)

        # 2. Gather the images and labels of this rank's micro-batches.
        parts = []
        for slots in self._slots(bucket, len(rows)):
            # Slots beyond the last sample repeat earlier samples, with weight 0.
            positions = slots % len(rows)
            weights = (slots < len(rows)).astype(np.float32)
            images = self.images.gather(rows[positions], decoder)
            ids = self.labels.gather(rows[positions], label_length)
            lengths = self.labels.lengths(rows[positions])
            if joined:  # Some samples are replaced by two words side by side.
                for index in np.flatnonzero(np.isin(positions, list(joined))):
                    line = joined[positions[index]]
                    images.pixels.numpy()[index] = line.pixels
                    images.extents.numpy()[index] = line.extent
                    ids[index, : len(line.ids)], lengths[index] = line.ids, len(line.ids)
            labels = Labels(*map(torch.from_numpy, (ids, lengths, weights)))
            parts.append(MicroBatch(images, labels, torch.from_numpy(draws[positions])))
        rehearsed = []
        if self.rehearses:
            parts = self._with_rehearsal(parts, step, bucket, len(rows))
            rehearsed = [number for part in parts for number in part.rehearsal[0].tolist()]

        # 3. Move them to the device.
        if self.device.type == "cuda":
            parts = _copy_to_gpu(parts, self.device)
        return Batch(parts, len(rows), canvas, rehearsed)

    def batches(self, steps: range, processes: int = 0) -> Generator[Batch]:
        """Yields the batches of `steps` in order, while threads prefetch the next ones.

        Args:
            steps: The numbers of the steps.
            processes: How many processes decode the images that are not in the cache. With 0, the
                prefetching thread decodes them.
        """
        threads = processes + 1
        with (
            decoding_processes(processes) as decoder,
            ThreadPoolExecutor(threads, "loader") as pool,
        ):
            pending = deque(
                pool.submit(self._build, step, decoder) for step in steps[: threads + 1]
            )
            for step in steps:
                if (later := step + (threads + 1) * steps.step) in steps:
                    pending.append(pool.submit(self._build, later, decoder))
                yield self._with_plugins(pending.popleft().result(), step)

    def _with_plugins(self, batch: Batch, step: int) -> Batch:
        """Runs on the step's own thread, because a plugin may use the global random generators."""
        if not self.plugins:
            return batch
        parts = [
            p._replace(images=self.plugins(p.images, p.draws[:, DRAWS:], step, self.rank, index))
            for index, p in enumerate(batch.parts)
        ]
        return batch._replace(parts=parts)

    def _with_rehearsal(
        self, parts: list[MicroBatch], step: int, bucket: int, samples: int
    ) -> list[MicroBatch]:
        """Divides a step's rehearsal lines among the micro-batches of all ranks.

        The lines are random, so they are taken in turn, and each group of them is repeated. Their
        weights add up to the number of samples, by which the step divides its loss.
        """
        count, most = (
            math.ceil(size / SAMPLES_PER_REHEARSAL_LINE)
            for size in (self.sampler.batch_size(bucket), self.sampler.most_per_step)
        )
        size = math.ceil(count / self.ranks / len(parts))
        slots = np.arange(self.ranks * len(parts) * size).reshape(self.ranks, -1, size)[self.rank]
        weights = torch.from_numpy((slots < count) * samples / count).float()
        turn, line = np.divmod(step * most + slots % count, REHEARSED_TOGETHER)
        first = turn // REHEARSAL_REPEATS * REHEARSED_TOGETHER
        numbers = torch.from_numpy((first + line) % REHEARSAL_LINES)
        return [
            p._replace(rehearsal=(n, w)) for p, n, w in zip(parts, numbers, weights, strict=True)
        ]

    def _padded_label_length(self, rows: Rows, joined: dict[int, JoinedLine], canvas: Size) -> int:
        """Returns the length to which all labels of a step are padded."""
        longest = max([self.labels.lengths(rows).max(), *(len(j.ids) for j in joined.values())])
        padded = math.ceil(longest / self.label_multiple) * self.label_multiple
        limit = max(self.longest_labels.values()) if self.joiner else self.longest_labels[canvas]
        return min(padded, max(longest, limit))

    def _slots(self, bucket: int, samples: int) -> NDArray[np.int64]:
        """Returns this rank's positions in a step, as (micro-batches, samples per micro-batch).

        There may be more slots than samples. On a GPU, the shape depends only on the bucket.
        """
        most = self.sampler.batch_size(bucket) if self.device.type == "cuda" else samples
        per_rank = math.ceil(most / self.ranks)
        count = math.ceil(per_rank / self.micro_batch_size)
        size = math.ceil(per_rank / count)
        return np.arange(self.ranks * count * size).reshape(self.ranks, count, size)[self.rank]


def _copy_to_gpu(parts: list[MicroBatch], device: torch.device) -> list[MicroBatch]:
    """Copies from pinned memory on a separate stream, so that it overlaps the previous step."""
    stream = get_stream(device, "copy")
    with torch.cuda.device(device), torch.cuda.stream(stream):
        copies = [p.map(lambda t: t.pin_memory().to(device, non_blocking=True)) for p in parts]
    stream.synchronize()  # This blocks only the loader's thread.
    for part in copies:
        for tensor in part.tensors():
            # Otherwise the allocator could reuse the memory while the step still reads it.
            tensor.record_stream(get_stream(device, "step"))
    return copies


@cache
def get_stream(device: torch.device, purpose: Literal["copy", "step"]) -> torch.cuda.Stream:
    """Returns the device's one CUDA stream for copying batches, or for running steps."""
    return torch.cuda.Stream(device)
