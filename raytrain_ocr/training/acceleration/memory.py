"""Finds the largest micro-batch that fits in memory, before training starts."""

import copy
import math
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from raytrain_ocr.data.loading.batch import Images, Labels
from raytrain_ocr.data.loading.canvas import Size
from raytrain_ocr.errors import InputError
from raytrain_ocr.networks.recognizer import Recognizer
from raytrain_ocr.training.hardware import autocast

# On a CPU the limit is fixed, because a process that tries too much is killed.
CPU_ACTIVATION_BYTES = 2 * 2**30
# This factor covers the backward pass's own tensors, workspaces and fragmentation.
HEADROOM = 1.6


def largest_micro_batch(
    model: Recognizer, longest_labels: dict[Size, int], precision: str, most: int, gpu_share: float
) -> int:
    """Estimates the size from the activations of one sample. On a GPU, it then tries that size.

    Args:
        longest_labels: The length of the longest label in each bucket.
        most: An upper limit for the result.
        gpu_share: The part of the GPU's memory that may be used.
    """
    probe = copy.deepcopy(model).train()  # BatchNorm must not learn from these images.
    # No bucket needs more than the largest canvas would with the longest label.
    canvas, length = max(longest_labels, key=math.prod), max(longest_labels.values())
    worst = partial(_loss, probe, canvas, length, precision)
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


def _loss(model: Recognizer, canvas: Size, length: int, precision: str, samples: int) -> Tensor:
    pixels = torch.zeros(samples, *canvas, model.image.channels, dtype=torch.uint8)
    images = Images(pixels, torch.tensor([canvas] * samples)).to(model.device)
    labels = Labels.of([[1] * length] * samples, [True] * samples).to(model.device)
    with autocast(precision, model.device):
        return model(images, labels).total


def _kept_bytes(forward: Callable[[int], Tensor], samples: int) -> int:
    """Returns the bytes that autograd saves for the backward pass."""
    storages: dict[int, int] = {}

    def note(tensor: Tensor) -> Tensor:
        storages[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor.detach()

    with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
        forward(samples)
    return sum(storages.values())
