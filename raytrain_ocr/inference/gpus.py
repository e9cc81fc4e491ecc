"""Tells whether a model will run on a GPU. On a machine with none, PyTorch is not imported."""

import ctypes
import sys


def wants_gpu(setting: str) -> bool:
    """Takes the value of `cluster.device`."""
    if setting != "auto" or not _has_nvidia_driver():
        return setting == "gpu"
    import torch  # It may be a build for the CPU, or the GPUs may be hidden from this process.

    return torch.cuda.is_available()


def _has_nvidia_driver() -> bool:
    try:
        ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")
    except OSError:
        return False
    return True
