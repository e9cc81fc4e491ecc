"""Runs image work on several cores, and keeps the order of its results."""

import multiprocessing
import os
import pickle
import tempfile
import threading
from collections import deque
from collections.abc import Callable, Generator, Iterator
from concurrent.futures import BrokenExecutor, Future, ThreadPoolExecutor
from functools import cache
from itertools import islice
from typing import Any, TypeVar

from raytrain_ocr.runtime.process import cores_of_machine

Chunk = TypeVar("Chunk")
Result = TypeVar("Result")

MAX_PROCESSES = 32
CHUNKS_PER_PROCESS = 8
IDLE_SECONDS = 30  # Then a process of `process_pool` exits, until there is work again.


def in_parallel(work: Callable[[Chunk], Result], chunks: Iterator[Chunk]) -> Iterator[Result]:
    """Yields `work(chunk)` for each chunk, in order. Only a few chunks per core are in memory.

    It uses processes, because Pillow holds the GIL for most of a small image's time.
    """
    import joblib  # This is here so that prediction does not wait for it.

    cores = min(cores_of_machine(), MAX_PROCESSES)
    # joblib is used because its processes, unlike multiprocessing's, do not rerun the main script.
    with joblib.Parallel(cores, batch_size=1) as parallel:
        while group := list(islice(chunks, CHUNKS_PER_PROCESS * cores)):
            if len(group) < CHUNKS_PER_PROCESS:  # This little work is not worth starting a process.
                yield from map(work, group)
            else:
                yield from parallel(map(joblib.delayed(work), group))


def process_pool(count: int) -> Any:
    """Returns an executor for image work. Its processes start at its first task."""
    from joblib.externals.loky import ProcessPoolExecutor

    return ProcessPoolExecutor(count, timeout=IDLE_SECONDS, initializer=_disable_opencv_threads)


def _disable_opencv_threads() -> None:
    import cv2

    cv2.setNumThreads(0)


_shared_pool, _CHOOSING_POOL = cache(process_pool), threading.Lock()


def in_a_process(work: Callable[[Chunk], Result], chunk: Chunk, processes: int) -> Result:
    """Returns a large `work(chunk)` from one of so many processes, which outlive the call.

    It comes back in a file. A pipe gives a little at a time, and each read would wait for the GIL.
    """
    if multiprocessing.current_process().daemon:  # It may have no children.
        return work(chunk)
    with _CHOOSING_POOL:  # Otherwise each of several threads would make one.
        pool = _shared_pool(processes)
    try:
        with tempfile.NamedTemporaryFile() as file:
            pool.submit(_work_into, file.name, os.getcwd(), work, chunk).result()
            return pickle.load(file)
    except BrokenExecutor:  # A process was killed. The next call gets new ones.
        _shared_pool.cache_clear()
        raise
    except OSError:  # The temporary folder is full. If the cause is another, it comes again.
        return work(chunk)


def _work_into(file: str, folder: str, work: Callable[[Chunk], object], chunk: Chunk) -> None:
    os.chdir(folder)  # The caller may have moved since this process started.
    with open(file, "r+b") as opened:
        pickle.dump(work(chunk), opened, pickle.HIGHEST_PROTOCOL)


def in_threads(
    work: Callable[[Chunk], Result], chunks: Iterator[Chunk], threads: int, ahead: int = 2
) -> Generator[Result]:
    """Works like `in_parallel`, for work that releases the GIL. It starts at once.

    Each thread may be `ahead` chunks ahead of the caller.
    """
    pool, running = ThreadPoolExecutor(threads), deque[Future[Result]]()
    try:
        for chunk in chunks:
            running.append(pool.submit(work, chunk))
            while running and (running[0].done() or len(running) > ahead * threads):
                yield running.popleft().result()
        while running:
            yield running.popleft().result()
    finally:
        pool.shutdown(cancel_futures=True)
