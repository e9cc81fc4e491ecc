"""Runs image work on several cores, and keeps the order of its results."""

from collections import deque
from collections.abc import Callable, Generator, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from itertools import islice
from typing import TypeVar

Chunk = TypeVar("Chunk")
Result = TypeVar("Result")

MAX_PROCESSES = 32
CHUNKS_PER_PROCESS = 8


def in_parallel(work: Callable[[Chunk], Result], chunks: Iterator[Chunk]) -> Iterator[Result]:
    """Yields `work(chunk)` for each chunk, in order. Only a few chunks per core are in memory.

    It uses processes, because Pillow holds the GIL for most of a small image's time.
    """
    import joblib  # This is here so that prediction does not wait for it.

    cores = min(joblib.cpu_count(), MAX_PROCESSES)
    # joblib is used because its processes, unlike multiprocessing's, do not rerun the main script.
    with joblib.Parallel(cores, batch_size=1) as parallel:
        while group := list(islice(chunks, CHUNKS_PER_PROCESS * cores)):
            if len(group) < CHUNKS_PER_PROCESS:  # This little work is not worth starting a process.
                yield from map(work, group)
            else:
                yield from parallel(map(joblib.delayed(work), group))


def in_threads(
    work: Callable[[Chunk], Result], chunks: Iterator[Chunk], threads: int
) -> Generator[Result]:
    """Works like `in_parallel`, for work that releases the GIL. It starts at once."""
    pool, running = ThreadPoolExecutor(threads), deque[Future[Result]]()
    try:
        for chunk in chunks:
            running.append(pool.submit(work, chunk))
            while running and (running[0].done() or len(running) > 2 * threads):
                yield running.popleft().result()
        while running:
            yield running.popleft().result()
    finally:
        pool.shutdown(cancel_futures=True)
