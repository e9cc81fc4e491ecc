"""Applies `torch.compile` to a model's blocks, after checking it against the eager code."""

import copy
import hashlib
from collections.abc import Hashable
from contextlib import suppress
from pathlib import Path
from typing import Literal

import torch
from torch import Tensor

from raytrain_ocr.data.loading.loader import MicroBatch
from raytrain_ocr.errors import first_line
from raytrain_ocr.models.layers import DropPath, Repeated
from raytrain_ocr.models.recognizer import Recognizer
from raytrain_ocr.training.hardware import autocast, seed_device
from raytrain_ocr.training.torch_internals import compiler_cache_folder, configure_compiler

# The allowed relative difference of the gradients. Fused half-precision code rounds differently.
_TOLERANCES = {"fp32": 1e-2, "bf16": 0.2, "fp16": 0.2}
# All blocks share one `forward`, and each stage and shape is another compiled variant of it.
_RECOMPILE_LIMIT = 128

# The share of a step that compiling saves. It is measured for a CPU, and assumed for a GPU.
GAINS = {"cuda": 0.25, "cpu": 0.0}
SECONDS_PER_GRAPH = 10.0  # For the forward and backward code of one block at one shape.


def can_gain(model: Recognizer) -> bool:
    has_blocks = any(isinstance(module, Repeated) for module in model.modules())
    return has_blocks and in_a_long_run("auto", model.device)


def in_a_long_run(setting: bool | Literal["auto"], device: torch.device) -> bool:
    """Returns whether a run with this `train.compile` would compile, given enough steps."""
    return GAINS[device.type] > 0 if setting == "auto" else setting


def pays(model: Recognizer, seconds_left: float) -> bool:
    """Returns whether compiling with an empty cache saves time on steps that take this long."""
    costs = {repr(m): m.compile_cost for m in model.modules() if isinstance(m, Repeated)}
    # From the second shape on, a block is compiled for any size.
    graphs = sum(costs.values()) * min(len(model.image.sizes), 2)
    return GAINS[model.device.type] * seconds_left > graphs * SECONDS_PER_GRAPH


def is_cached(model: Recognizer, precision: str) -> bool:
    return _cache_marker(model, precision).exists()


def _cache_marker(model: Recognizer, precision: str) -> Path:
    """The marker is inside the compiler's cache, so emptying that cache also deletes it."""
    device = torch.cuda.get_device_name(model.device) if model.device.type == "cuda" else "cpu"
    variant = repr((model.config, precision, device, torch.__version__))
    return (
        compiler_cache_folder()
        / f"raytrain-ocr-{hashlib.sha256(variant.encode()).hexdigest()[:16]}"
    )


def compile_blocks(
    model: Recognizer, sample: MicroBatch, precision: str, checked: set[Hashable]
) -> str | None:
    """Compiles the model in place. Returns the reason if it stays uncompiled.

    Args:
        sample: A micro-batch on which to compare the compiled gradient with the eager one.
        checked: The variants that have passed that check in this process; this one is added.
            Compiled code outlives its model, so the next trial need not check it again.
    """
    # Dynamic shapes save a compilation for each bucket. With few buckets, static code is faster.
    dynamic_shapes = len(model.image.sizes) > 2
    variant = (repr(model.config), precision, model.device)
    if variant not in checked:
        configure_compiler(_RECOMPILE_LIMIT, dynamic_shapes, suppress_errors=False)
        if error := _check(model, sample, precision):
            return error
        checked.add(variant)
    with suppress(OSError):
        _cache_marker(model, precision).touch()
    # If a later shape fails to compile, it runs eagerly and does not end the run.
    configure_compiler(_RECOMPILE_LIMIT, dynamic_shapes, suppress_errors=True)
    _compile(model)
    return None


def _check(model: Recognizer, sample: MicroBatch, precision: str) -> str | None:
    """Compiles a copy of the model, and returns an error if its gradient is not the eager one."""
    trial = copy.deepcopy(model).train()
    for module in trial.modules():
        if isinstance(module, DropPath):
            module.keep.fill_(1)  # Compiled code draws other random numbers.
        elif isinstance(module, torch.nn.Dropout):
            module.p = 0
    plain = _gradient(trial, sample, precision)
    try:
        compiled = _gradient(_compile(trial), sample, precision)
    except Exception as error:  # The C compiler may be missing, or the driver too old.
        return f"compiling failed ({first_line(error)})"
    difference = float((compiled - plain).norm() / plain.norm())
    if plain.isfinite().all() and not difference <= _TOLERANCES[precision]:
        return f"the compiled gradient differs from the plain one by {difference:.1%}"
    return None


def _compile(model: Recognizer) -> Recognizer:
    for module in model.modules():
        if isinstance(module, Repeated):
            module.compile()
    return model


def _gradient(model: Recognizer, sample: MicroBatch, precision: str) -> Tensor:
    seed_device(0, model.device)
    with autocast(precision, model.device):
        loss = model(sample.images, sample.labels)
    gradients = torch.autograd.grad(loss.total / loss.num_targets.clamp(min=1), model.trainable)
    return torch.cat([gradient.flatten() for gradient in gradients])
