"""The cores that this process may use, and the settings of the processes that are our own."""

import atexit
import gc
import os
import sys
from functools import cache


def usable_cores() -> int:
    """Returns how many threads may compute at once. Ray tells its workers by OMP_NUM_THREADS."""
    setting = os.environ.get("OMP_NUM_THREADS", "")
    return max(int(setting), 1) if setting.isdigit() else cores_of_machine()


@cache
def cores_of_machine() -> int:
    """Returns the cores within this process's affinity, its container and its Slurm job."""
    import joblib

    # Slurm may allot cores without binding the job to them.
    return min(joblib.cpu_count(), int(os.environ.get("SLURM_CPUS_ON_NODE", sys.maxsize)))


def reduce_gc_overhead() -> None:
    """Makes the garbage collector run less often, and skips its work at exit.

    Otherwise it traverses all of PyTorch's objects many times, during import and at exit.
    """
    gc.set_threshold(50_000)
    atexit.register(gc.freeze)
