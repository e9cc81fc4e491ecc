"""Finds the largest micro-batch that fits in memory, before training starts."""

import copy
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from raytrain_ocr.data.loading.canvas import Size
from raytrain_ocr.errors import InputError
from raytrain_ocr.networks.network import Network
from raytrain_ocr.training.hardware import autocast

# On a CPU the limit is fixed, because a process that tries too much is killed.
CPU_ACTIVATION_BYTES = 2 * 2**30
# This factor covers the backward pass's own tensors, workspaces and fragmentation.
HEADROOM = 1.6


def largest_micro_batch(
    model: Network, canvas: Size, targets: Any, precision: str, most: int, gpu_share: float
) -> int:
    """Estimates the size from the activations of one sample. On a GPU, it then tries that size.

    Args:
        canvas: The largest size of an image.
        targets: The largest targets, as `Network.forward` takes them, for one sample.
        most: An upper limit for the result.
        gpu_share: The part of the GPU's memory that may be used.
    """
    probe = copy.deepcopy(model).train()  # BatchNorm must not learn from these images.

    def worst(samples: int) -> Tensor:
        repeated = targets._make(t.repeat_interleave(samples, 0).to(model.device) for t in targets)
        with autocast(precision, model.device):
            return probe(model.blank_images(samples, canvas), repeated).total

    per_sample = _kept_bytes(worst, 3) - _kept_bytes(worst, 2)
    if model.device.type != "cuda":
        return min(max(CPU_ACTIVATION_BYTES // per_sample, 1), most)

    torch.cuda.empty_cache()
    free, total = torch.cuda.mem_get_info(model.device)
    # The 4.5 is for gradients, DDP's buckets, two optimizer moments and a half-precision copy.
    budget = min(free, total * gpu_share) - 4.5 * sum(p.nbytes for p in model.parameters())
    return shrink_to_fit(worst, min(max(int(budget / (per_sample * HEADROOM)), 1), most))


def shrink_to_fit(forward: Callable[[int], Tensor], samples: int) -> int:
    """Halves `samples` until a forward and a backward pass fit in the GPU's memory."""
    while samples:
        try:
            forward(samples).backward()
            return samples
        except torch.OutOfMemoryError:
            samples //= 2
    raise InputError(
        "Not even one sample fits in the GPU's free memory. Choose a smaller model.name or "
        "smaller model.image.sizes."
    )


def _kept_bytes(forward: Callable[[int], Tensor], samples: int) -> int:
    """Returns the bytes that autograd saves for the backward pass."""
    storages: dict[int, int] = {}

    def note(tensor: Tensor) -> Tensor:
        storages[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor.detach()

    with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
        forward(samples)
    return sum(storages.values())
