"""Tells a slow worker from a stalled one. NCCL's watchdog does not see into a CUDA graph."""

import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager

BEAT_SECONDS = 2.0


class Heartbeat:
    """The worker has moved on since its last one."""


@contextmanager
def heartbeats(send: Callable[[Heartbeat], object]) -> Iterator[None]:
    """Sends one now and then, unless the calling thread stays within one call.

    Reports would not do: a large model on a CPU can take an hour from one to the next.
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
