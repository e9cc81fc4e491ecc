"""Compiles a model block by block, once the compiled code has matched the plain code."""

import copy
import hashlib
from contextlib import suppress
from pathlib import Path

import torch
from torch import Tensor

from raytrain_ocr.data.loading.loader import MicroBatch
from raytrain_ocr.errors import first_line
from raytrain_ocr.models.layers import DropPath, Repeated
from raytrain_ocr.models.recognizer import Recognizer
from raytrain_ocr.training.hardware import autocast, seed_device

# On the relative difference of the gradients. Half precision rounds at other places when fused.
_TOLERANCES = {"fp32": 1e-2, "bf16": 0.2, "fp16": 0.2}
# Compiled code outlives its model, so the next trial in this process needs no second proof.
_proven: set[tuple[str, str, torch.device]] = set()

# The share of a step that compiling saves. That of a CPU is measured, that of a GPU assumed.
GAINS = {"cuda": 0.25, "cpu": 0.0}
SECONDS_PER_GRAPH = 10.0  # For the forward and backward code of one block at one shape.


def can_gain(model: Recognizer) -> bool:
    return GAINS[model.device.type] > 0


def pays(model: Recognizer, seconds_left: float) -> bool:
    """Whether compiling with a cold cache shortens steps that would take this long without it."""
    blocks = {repr(module) for module in model.modules() if isinstance(module, Repeated)}
    # From the second shape on, a block is compiled for any size.
    graphs = len(blocks) * min(len(model.image.sizes), 2)
    return GAINS[model.device.type] * seconds_left > graphs * SECONDS_PER_GRAPH


def is_cached(model: Recognizer, precision: str) -> bool:
    return _cache_marker(model, precision).exists()


def _cache_marker(model: Recognizer, precision: str) -> Path:
    """It lies in the compiler's cache, and so goes when that is emptied."""
    from torch._inductor.runtime.cache_dir_utils import cache_dir

    device = torch.cuda.get_device_name(model.device) if model.device.type == "cuda" else "cpu"
    variant = repr((model.config, precision, device, torch.__version__))
    return Path(cache_dir(), f"raytrain-ocr-{hashlib.sha256(variant.encode()).hexdigest()[:16]}")


def compile_blocks(model: Recognizer, sample: MicroBatch, precision: str) -> str | None:
    """Returns why the model stays uncompiled, if it does."""
    # All blocks share one `forward`, and each stage and shape is another variant of it.
    torch._dynamo.config.recompile_limit = 128
    # Code for any size spares many buckets a compile each. With few, it would only be slower.
    torch._dynamo.config.automatic_dynamic_shapes = len(model.image.sizes) > 2
    variant = (repr(model.config), precision, model.device)
    if variant not in _proven and (fault := _fault(model, sample, precision)):
        return fault
    _proven.add(variant)
    with suppress(OSError):
        _cache_marker(model, precision).touch()
    # A later shape that fails to compile runs uncompiled; it must not end the run.
    torch._dynamo.config.suppress_errors = True
    _compile(model)
    return None


def _fault(model: Recognizer, sample: MicroBatch, precision: str) -> str | None:
    torch._dynamo.config.suppress_errors = False
    trial = copy.deepcopy(model).train()
    for module in trial.modules():
        if isinstance(module, DropPath):
            module.keep.fill_(1)  # Compiled code draws other random numbers.
        elif isinstance(module, torch.nn.Dropout):
            module.p = 0
    plain = _gradient(trial, sample, precision)
    try:
        compiled = _gradient(_compile(trial), sample, precision)
    except Exception as error:  # A missing C compiler, an old driver, a compiler's bug.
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
    gradients = torch.autograd.grad(
        loss.total / loss.num_targets.clamp(min=1), list(model.parameters())
    )
    return torch.cat([gradient.flatten() for gradient in gradients])
