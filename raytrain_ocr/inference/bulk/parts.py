"""Divides many images into parts, each of which becomes one Parquet file.

What is done is known for each image, by its key, and not for each part. So a part can be as long as
the speed of the model allows, and images can be added later.
"""

import hashlib
import zlib
from array import array
from collections.abc import Iterable, Iterator
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from raytrain_ocr.data.sample import Sample
from raytrain_ocr.data.sources import with_file_states
from raytrain_ocr.files.location import Location
from raytrain_ocr.inference.inputs import bytes_held

Keys = NDArray[np.uint64]
Stamps = NDArray[np.uint32]  # See `stamps_of`.

PART_SECONDS = 10.0  # An interruption loses at most about this much of each worker's time.
PART_BYTES = 16 * 2**20  # For the images that travel in a part, and for its Parquet file.
FEWEST, MOST = 16, 16_384  # Images in a part.
GROWTH = 8  # A short part measures the speed badly, so the next is at most this many times longer.
PROBES = 32


class Part(NamedTuple):
    name: str  # The number of its first image, so that the files sort in the order of the source.
    samples: list[Sample]
    keys: Keys


class FinishedPart(NamedTuple):
    name: str
    content: bytes  # The Parquet file of its readable images.
    unreadable: bytes | None  # That of the others, if the table has rows for them.
    errors: list[str]
    images: int
    seconds: float
    node: str
    unopened: set[Location]  # The files that were missing or forbidden on that node.


class Survey(NamedTuple):
    """What one pass over the names of the images finds."""

    keys: Keys  # Sorted, and without repeats.
    repeats: int
    probes: list[Location]  # Files from all over the source, by which to test access to it.

    @classmethod
    def of(cls, samples: Iterable[Sample]) -> "Survey":
        keys, probes, stride = array("Q"), list[Location](), 1
        for number, sample in enumerate(samples):
            keys.append(key_of(sample))
            if number % stride == 0 and isinstance(sample.image, Location):
                probes.append(sample.image)
                if len(probes) == 2 * PROBES:
                    probes, stride = probes[::2], 2 * stride
        ordered = np.frombuffer(keys, np.uint64)
        ordered.sort()  # `np.unique` would need several times the memory.
        distinct = ordered[np.append(True, ordered[1:] != ordered[:-1])]
        return cls(distinct, len(keys) - len(distinct), list(dict.fromkeys(probes)))


def key_of(sample: Sample) -> int:
    """Identifies an image by its name and its place. One that has no file is hashed instead."""
    region, image = sample.region, sample.image
    outline = region and (region.outline, region.baseline, region.page_size, region.rotation)
    digest = hashlib.blake2b(ascii((sample.name, outline)).encode(), digest_size=8)
    digest.update(image if isinstance(image, bytes) else ascii(str(image)).encode())
    return int.from_bytes(digest.digest())


def stamps_of(samples: Iterable[Sample]) -> Iterator[tuple[Sample, int]]:
    """Yields each sample with a hash of its file's size and time, or with 0 if it has no file."""
    for sample, state in with_file_states(samples):
        yield sample, zlib.crc32(repr(state).encode()) if state else 0


class Backlog:
    """The images that have no result yet. Iterating it cuts them into parts, once.

    Args:
        samples: All images, as they were surveyed.
        keys: The keys of the survey.
    """

    def __init__(self, samples: Iterable[Sample], keys: Keys) -> None:
        self._samples, self._keys = samples, keys
        self._waits = np.ones(len(keys), bool)
        self._size, self.left = FEWEST, len(keys)

    def count_strangers(self, done: Keys) -> int:
        """Returns how many of these images are not in the source."""
        return int((self._keys[self._index(done)] != done).sum())

    def count_changed(self, done: Keys, stamps: Stamps) -> int:
        """Returns how many of these images have another file now. A missing one has not changed."""
        now = self._stamps[self._index(done)] if stamps.any() else stamps
        return int(((now != stamps) & (now > 0) & (stamps > 0)).sum())

    def remove(self, done: Keys) -> None:
        """Removes images that have a result."""
        at = self._index(done)
        self.left -= int(self._waits[at].sum())
        self._waits[at] = False

    @cached_property
    def _stamps(self) -> Stamps:
        stamps = np.zeros(len(self._keys), np.uint32)
        for sample, stamp in stamps_of(self._samples):
            stamps[self._index(np.uint64(key_of(sample)))] = stamp
        return stamps

    def _index(self, keys: Keys | np.uint64) -> Any:
        return self._keys.searchsorted(keys) % len(self._keys)

    def parts(self, workers: int) -> Iterator[Part]:
        samples, keys, held, first = list[Sample](), list[int](), 0, 0
        for number, sample in enumerate(self._samples):
            key = np.uint64(key_of(sample))
            at = self._index(key)
            if self._keys[at] != key or not self._waits[at]:
                continue
            self._waits[at], self.left = False, self.left - 1
            first = first if samples else number
            samples.append(sample)
            keys.append(int(key))
            held += bytes_held(sample)
            # The last parts are short, so that the workers end together.
            size = min(self._size, max(self.left // workers, FEWEST) if workers > 1 else MOST)
            if len(samples) >= size or held >= PART_BYTES or not self.left:
                yield Part(f"{first:010d}", samples, np.array(keys, np.uint64))
                samples, keys, held = [], [], 0
            if not self.left:
                return

    def adapt(self, part: FinishedPart, workers: int) -> None:
        """Sets the length of the next parts by the time and the size of a finished one."""
        # One process writes all files, so a large cluster must not finish too many in a second.
        seconds = max(PART_SECONDS, workers / 2)
        factor = min(seconds / part.seconds, PART_BYTES / len(part.content), GROWTH)
        self._size = min(max(int(part.images * factor), FEWEST), MOST)
