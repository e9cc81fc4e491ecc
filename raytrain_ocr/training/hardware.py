"""Precision, seeding and process settings for the device that trains."""

import ctypes
import platform
import resource
from contextlib import AbstractContextManager

import cv2
import torch

from raytrain_ocr.data.loading.loader import get_stream
from raytrain_ocr.errors import InputError

DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16, "fp32": torch.float32}
_M_TRIM_THRESHOLD, _M_MMAP_MAX = -1, -4


def prepare_process(device: torch.device) -> None:
    """Applies the process-wide settings that make training fast on this device."""
    cv2.setNumThreads(0)  # The loader has threads of its own.
    if device.type == "cuda":
        torch.cuda.set_device(device)
        # A CUDA graph cannot capture the default stream, and autograd keeps its first stream.
        torch.cuda.set_stream(get_stream(device, "step"))
        # `cudnn.benchmark` stays off. On an H100 it took 2 s for each shape, and gained nothing.
        return
    torch.set_flush_denormal(True)  # A confident softmax has many denormals, which are slow.
    if platform.libc_ver()[0] == "glibc":
        # Keep freed memory. glibc would return it to the system, and page it in at every step.
        libc = ctypes.CDLL(None)
        libc.mallopt(_M_MMAP_MAX, 0)
        libc.mallopt(_M_TRIM_THRESHOLD, 2**31 - 1)


def resolve_precision(precision: str, device: torch.device) -> str:
    if device.type != "cuda":
        return "fp32" if precision == "auto" else precision
    has_bf16 = torch.cuda.is_bf16_supported(including_emulation=False)
    if precision == "bf16" and not has_bf16:
        raise InputError("This GPU has no bf16. Set train.precision to auto or fp16.")
    return ("bf16" if has_bf16 else "fp16") if precision == "auto" else precision


def common_precision(precisions: list[str]) -> str:
    """Returns one precision for all ranks. Different loss scales would split their weights."""
    return max(precisions, key=list(DTYPES).index)


def autocast(precision: str, device: torch.device) -> AbstractContextManager[object]:
    return torch.autocast(device.type, DTYPES[precision], enabled=precision != "fp32")


def seed_device(seed: int, device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.manual_seed(seed)
    else:
        torch.default_generator.manual_seed(seed)


def peak_memory_bytes(device: torch.device) -> int:
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device)

    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return peak if platform.system() == "Darwin" else peak * 1024
