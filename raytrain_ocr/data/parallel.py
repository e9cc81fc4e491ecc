"""Work on images in processes, since Pillow holds the GIL for most of a small image."""

from collections.abc import Callable, Iterator
from itertools import islice
from typing import TypeVar

import joblib

Chunk = TypeVar("Chunk")
Result = TypeVar("Result")

MAX_PROCESSES = 32
CHUNKS_PER_PROCESS = 8


def in_parallel(work: Callable[[Chunk], Result], chunks: Iterator[Chunk]) -> Iterator[Result]:
    """Results in order. Memory holds a few chunks a core, however many there are."""
    cores = min(joblib.cpu_count(), MAX_PROCESSES)
    # Unlike the processes of multiprocessing, joblib's do not run the user's script again.
    with joblib.Parallel(cores, batch_size=1) as parallel:
        while some := list(islice(chunks, CHUNKS_PER_PROCESS * cores)):
            if len(some) < CHUNKS_PER_PROCESS:  # Not worth starting a process.
                yield from map(work, some)
            else:
                yield from parallel(map(joblib.delayed(work), some))
