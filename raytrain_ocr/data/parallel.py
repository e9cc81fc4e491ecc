"""Runs image work in processes, because Pillow holds the GIL for most of a small image's time."""

from collections.abc import Callable, Iterator
from itertools import islice
from typing import TypeVar

import joblib

Chunk = TypeVar("Chunk")
Result = TypeVar("Result")

MAX_PROCESSES = 32
CHUNKS_PER_PROCESS = 8


def in_parallel(work: Callable[[Chunk], Result], chunks: Iterator[Chunk]) -> Iterator[Result]:
    """Yields `work(chunk)` for each chunk, in order. Only a few chunks per core are in memory."""
    cores = min(joblib.cpu_count(), MAX_PROCESSES)
    # joblib is used because its processes, unlike multiprocessing's, do not rerun the main script.
    with joblib.Parallel(cores, batch_size=1) as parallel:
        while group := list(islice(chunks, CHUNKS_PER_PROCESS * cores)):
            if len(group) < CHUNKS_PER_PROCESS:  # This little work is not worth starting a process.
                yield from map(work, group)
            else:
                yield from parallel(map(joblib.delayed(work), group))
