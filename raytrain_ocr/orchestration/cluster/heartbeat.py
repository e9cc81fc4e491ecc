"""Tells a slow worker from a stalled one. NCCL's own watchdog does not cover CUDA graphs."""

import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager

BEAT_SECONDS = 2.0


class Heartbeat:
    """A message that the worker has made progress since its last heartbeat."""


@contextmanager
def heartbeats(send: Callable[[Heartbeat], object]) -> Iterator[None]:
    """Sends a heartbeat every few seconds, unless the calling thread is stuck in one call.

    Reports are too rare for this: a large model on a CPU can take an hour between two of them.
    """
    watched, ended = threading.get_ident(), threading.Event()

    def beat() -> None:
        before = None
        while True:
            frame = sys._current_frames()[watched]
            # Holding the frame keeps a later call from getting the same address.
            if (now := (frame, frame.f_lasti)) != before:
                send(Heartbeat())
            before = now
            if ended.wait(BEAT_SECONDS):
                return

    thread = threading.Thread(target=beat, name="heartbeat", daemon=True)
    thread.start()
    try:
        yield
    finally:
        ended.set()
        thread.join()
