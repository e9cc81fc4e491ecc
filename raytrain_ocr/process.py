"""Settings for a process that is ours alone, and so not for one that calls us as a library."""

import atexit
import gc


def reduce_gc_overhead() -> None:
    """Python's collector would walk through all of PyTorch many times, at import and at exit."""
    gc.set_threshold(50_000)
    atexit.register(gc.freeze)
