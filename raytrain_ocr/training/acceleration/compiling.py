"""The fast paths that only a long run can afford: `torch.compile`, and the attention kernel.

Each is tried on a copy of the model. It must give the eager result, and on a GPU it must be faster.
"""

import copy
from collections.abc import Hashable
from contextlib import suppress
from functools import partial
from importlib import import_module
from typing import Literal, NamedTuple

import torch
from torch import Tensor

from raytrain_ocr.data.loading.augment import augment
from raytrain_ocr.data.loading.loader import MicroBatch
from raytrain_ocr.errors import first_line
from raytrain_ocr.networks.cuda_graph import CudaRecorder, Work
from raytrain_ocr.networks.layers import Attention, DropPath, Repeated
from raytrain_ocr.networks.network import Network
from raytrain_ocr.runtime.torch_internals import configure_compiler
from raytrain_ocr.training.hardware import autocast, seconds_per_call, seed_device
from raytrain_ocr.training.step import Step

# The allowed relative difference of the gradients, beyond `_rounding`. Fused code rounds otherwise.
_TOLERANCES = {"fp32": 1e-2, "bf16": 0.2, "fp16": 0.2}
_PIXEL_TOLERANCE = 1e-2
# All blocks share one `forward`, and each stage and shape is another compiled variant of it.
_RECOMPILE_LIMIT = 128

# The share of a step that compiling saves. It is measured for a CPU, and assumed for a GPU.
GAINS = {"cuda": 0.25, "cpu": 0.0}
SECONDS_PER_GRAPH = 10.0  # For the forward and backward code of one block at one shape.


class Choice(NamedTuple):
    """The paths that have passed their trial."""

    blocks: bool = False
    attention: tuple[str, ...] = ()  # The classes of attention that use the kernel.
    augmentation: bool = False
    why_not: str = ""  # Why the blocks stay uncompiled.


# Compiled code outlives its model, so a process keeps its choices for the next trial of a search.
Choices = dict[Hashable, Choice]


class _Refused(Exception):
    """A path has failed its trial."""


def can_gain(model: Network) -> bool:
    has_blocks = any(isinstance(module, Repeated) for module in model.modules())
    return has_blocks and in_a_long_run("auto", model.device)


def in_a_long_run(setting: bool | Literal["auto"], device: torch.device) -> bool:
    """Returns whether a run with this `train.compile` would compile, given enough steps."""
    return GAINS[device.type] > 0 if setting == "auto" else setting


def pays(model: Network, seconds_left: float) -> bool:
    """Returns whether compiling with an empty cache saves time on steps that take this long."""
    costs = {repr(m): m.compile_cost for m in model.modules() if isinstance(m, Repeated)}
    # From the second shape on, a block is compiled for any size.
    graphs = sum(costs.values()) * min(len(model.image.sizes), 2)
    return GAINS[model.device.type] * seconds_left > graphs * SECONDS_PER_GRAPH


def variant_of(step: Step) -> Hashable:
    """Returns a key that is equal for steps that can share their compiled code."""
    return repr(step.model.config), step.strength, step.precision, step.model.device


def compile_step(step: Step, sample: MicroBatch, choices: Choices, graphed: bool) -> Choice:
    """Turns on the paths that pass their trial, or have passed it in `choices`.

    Args:
        sample: The micro-batch of the trials.
        graphed: Whether the run replays CUDA graphs, and so does not pay for launching kernels.
    """
    # Dynamic shapes save a compilation for each bucket. With few buckets, static code is faster.
    dynamic_shapes = len(step.model.image.sizes) > 2
    # cuDNN's attention is faster than the others, but plans each shape for half a second.
    torch.backends.cuda.enable_cudnn_sdp(not dynamic_shapes)
    if (variant := variant_of(step)) not in choices:
        configure_compiler(_RECOMPILE_LIMIT, dynamic_shapes, suppress_errors=False)
        choices[variant] = _choose(step, sample, graphed)
    # If a later shape fails to compile, it runs eagerly and does not end the run.
    configure_compiler(_RECOMPILE_LIMIT, dynamic_shapes, suppress_errors=True)
    choice = choices[variant]
    if choice.blocks:
        _compile(step.model)
    _use_kernel(step.model, choice.attention)
    step.compiles_augmentation = choice.augmentation
    return choice


def _choose(step: Step, sample: MicroBatch, graphed: bool) -> Choice:
    model = copy.deepcopy(step.model).train()
    model.refines = False  # That loss runs on the host, which would spoil the timing.
    for module in model.modules():
        if isinstance(module, DropPath):
            module.keep.fill_(1)  # Compiled code draws other random numbers.
        elif isinstance(module, torch.nn.Dropout):
            module.p = 0
    seed_device(0, model.device)
    gradient = partial(_gradient, model, sample, step.precision, step.model.use_kernels)
    try:
        tolerance = _TOLERANCES[step.precision] + _rounding(model, sample, step.precision)
        trial = _Trial("gradient", gradient, tolerance, graphed)
        _compile(model)
        trial.require_gain(gradient)
    except (_Refused, torch.OutOfMemoryError) as refusal:
        return Choice(why_not=first_line(refusal))

    choice = Choice(blocks=True)
    for kind in _kinds_for_the_kernel(step):
        _use_kernel(model, kinds := (*choice.attention, kind))
        with suppress(_Refused, torch.OutOfMemoryError, ImportError):
            import_module("raytrain_ocr.networks.attention_kernel")  # The compiler cannot do that.
            trial.require_gain(gradient)
            choice = choice._replace(attention=kinds)

    def pixels(compiled: bool) -> Tensor:
        return augment(sample.images, sample.draws, step.strength, compiled).pixels

    if any(step.strength) and _is_timed(model.device):
        with suppress(_Refused, torch.OutOfMemoryError):
            trial = _Trial("image", partial(pixels, False), _PIXEL_TOLERANCE, graphed)
            trial.require_gain(partial(pixels, True))
            choice = choice._replace(augmentation=True)
    return choice


class _Trial:
    """Holds the result of the plain code, and the shortest time so far."""

    def __init__(self, name: str, plain: Work, tolerance: float, graphed: bool) -> None:
        self._name, self._tolerance, self._graphed = name, tolerance, graphed
        self._expected = plain()
        self._timed = _is_timed(self._expected.device)
        self._shortest = self._seconds(plain) if self._timed else 0.0

    def require_gain(self, work: Work) -> None:
        """Raises _Refused unless `work` gives the plain result, sooner than all before it."""
        try:
            difference = float((work() - self._expected).norm() / self._expected.norm())
        except Exception as error:  # The C compiler may be missing, or the driver too old.
            raise _Refused(f"compiling failed ({first_line(error)})") from None
        if self._expected.isfinite().all() and not difference <= self._tolerance:
            raise _Refused(
                f"the compiled {self._name} differs from the plain one by {difference:.1%}"
            )
        if self._timed:
            if not (seconds := self._seconds(work)) < self._shortest:
                raise _Refused("the compiled code is no faster on this GPU")
            self._shortest = seconds

    def _seconds(self, work: Work) -> float:
        if self._graphed:
            with suppress(Exception):  # The step's own capture will say why it cannot be recorded.
                work = CudaRecorder()(work)
        return seconds_per_call(work, self._expected.device)


def _is_timed(device: torch.device) -> bool:
    """A run on a CPU is repeatable bit for bit, so no clock may choose its code."""
    return device.type == "cuda"


def _kinds_for_the_kernel(step: Step) -> list[str]:
    # Before Ampere, Triton does not use the tensor cores. Those GPUs train in fp16.
    if step.precision != "bf16" or not _is_timed(step.model.device):
        return []
    mixers = (m for m in step.model.modules() if isinstance(m, Attention) and m.fits_kernel)
    return list(dict.fromkeys(type(mixer).__name__ for mixer in mixers))


def _use_kernel(model: Network, kinds: tuple[str, ...]) -> None:
    for module in model.modules():
        if isinstance(module, Attention):
            module.use_kernel = module.fits_kernel and type(module).__name__ in kinds


def _compile(model: Network) -> None:
    for module in model.modules():
        if isinstance(module, Repeated):
            module.compile()


def _rounding(model: Network, sample: MicroBatch, precision: str) -> float:
    """Returns how far this precision's gradient is from that in fp32. It may be 40%."""
    few = sample.map(lambda tensor: tensor[:2])
    rounded, exact = (_gradient(model, few, kind, False) for kind in (precision, "fp32"))
    return float(((rounded - exact).norm() / exact.norm()).nan_to_num(0, 0).clamp(max=0.5))


def _gradient(model: Network, sample: MicroBatch, precision: str, use_kernels: bool) -> Tensor:
    model.use_kernels = use_kernels
    with autocast(precision, model.device):
        loss = model(sample.images, sample.labels)
    gradients = torch.autograd.grad(loss.total / loss.num_targets.clamp(min=1), model.trainable)
    return torch.cat([gradient.flatten() for gradient in gradients])
