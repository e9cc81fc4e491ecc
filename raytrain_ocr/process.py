"""Process-wide settings. They are for our own processes, not for programs that import us."""

import atexit
import gc


def reduce_gc_overhead() -> None:
    """Makes the garbage collector run less often, and skips its work at exit.

    Otherwise it traverses all of PyTorch's objects many times, during import and at exit.
    """
    gc.set_threshold(50_000)
    atexit.register(gc.freeze)
