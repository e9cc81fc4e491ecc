"""Finds, before training, a micro-batch that fits."""

import copy

import numpy as np
import torch
from torch import Tensor

from raytrain_ocr.data.batch import Images, Labels
from raytrain_ocr.data.canvas import Size
from raytrain_ocr.errors import InputError
from raytrain_ocr.models.recognizer import Recognizer
from raytrain_ocr.training.hardware import autocast

# A CPU cannot be asked, since running out there gets the process killed.
CPU_ACTIVATION_BYTES = 2 * 2**30
# Beyond what autograd keeps: the backward pass's own tensors, workspaces and fragmentation.
HEADROOM = 1.6


def largest_micro_batch(
    model: Recognizer, longest_labels: dict[Size, int], precision: str, gpu_share: float
) -> int:
    """Measures what autograd keeps for a sample of each bucket, with its longest label."""
    probe = copy.deepcopy(model).train()  # BatchNorm must not learn from these images.
    per_sample = max(
        _kept_bytes(probe, canvas, length, 3, precision)
        - _kept_bytes(probe, canvas, length, 2, precision)
        for canvas, length in longest_labels.items()
    )
    del probe
    if model.device.type != "cuda":
        return max(CPU_ACTIVATION_BYTES // per_sample, 1)

    torch.cuda.empty_cache()
    free, total = torch.cuda.mem_get_info(model.device)
    # Gradients, their buckets, two optimizer moments and the weights' half-precision copy.
    budget = min(free, total * gpu_share) - 4.5 * sum(p.nbytes for p in model.parameters())
    if budget < per_sample * HEADROOM:
        raise InputError(
            f"Not even one sample fits in the GPU's {free / 2**30:.1f} GiB of free memory. "
            "Choose a smaller model.name or smaller model.image.sizes."
        )
    return int(budget / (per_sample * HEADROOM))


def _kept_bytes(model: Recognizer, canvas: Size, length: int, samples: int, precision: str) -> int:
    storages: dict[int, int] = {}

    def note(tensor: Tensor) -> Tensor:
        storages[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor.detach()

    pixels = torch.zeros(samples, *canvas, model.image.channels, dtype=torch.uint8)
    images = Images(pixels, torch.tensor([canvas] * samples)).to(model.device)
    labels = Labels.of(np.ones((samples, length), int).tolist(), [True] * samples)
    with (
        torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor),
        autocast(precision, model.device),
    ):
        model(images, labels.to(model.device))
    return sum(storages.values())
