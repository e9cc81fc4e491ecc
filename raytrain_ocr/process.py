"""The cores that this process may use, and the settings of the processes that are our own."""

import atexit
import gc
import os
from functools import cache


def usable_cores() -> int:
    """Returns how many threads may compute at once. Ray tells its workers by OMP_NUM_THREADS."""
    setting = os.environ.get("OMP_NUM_THREADS", "")
    return max(int(setting), 1) if setting.isdigit() else _cores_of_machine()


@cache
def _cores_of_machine() -> int:
    import joblib  # It knows the limits of a container.

    return int(joblib.cpu_count())


def reduce_gc_overhead() -> None:
    """Makes the garbage collector run less often, and skips its work at exit.

    Otherwise it traverses all of PyTorch's objects many times, during import and at exit.
    """
    gc.set_threshold(50_000)
    atexit.register(gc.freeze)
