"""Fused optimizers, and the learning rate as a function of the step."""

import math
from typing import Any

import torch
from torch import Tensor, nn

from raytrain_ocr.config import OptimConfig
from raytrain_ocr.networks.network import PER_CLASS
from raytrain_ocr.training.muon import Muon

# SGD adds its weight decay to the gradient, where AdamW's value would be far too large.
_WEIGHT_DECAY = {"adamw": 0.05, "muon": 0.05, "sgd": 1e-4}


def build_optimizer(
    model: nn.Module, optim: OptimConfig, lr: Tensor, precision: str
) -> torch.optim.Optimizer:
    """`lr` is a scalar on the device. It is changed in place, so that a CUDA graph sees it."""
    decay = _WEIGHT_DECAY[optim.name] if optim.weight_decay == "auto" else optim.weight_decay
    hidden, per_class, plain = [], [], []
    for name, parameter in model.named_parameters():
        if not parameter.requires_grad:
            continue
        if parameter.ndim < 2 or name.endswith("positions"):
            plain.append(parameter)
        elif name.endswith(PER_CLASS):
            per_class.append(parameter)
        else:
            hidden.append(parameter)
    dtype = torch.bfloat16 if precision == "bf16" else torch.float32
    groups: list[dict[str, Any]] = [
        {"params": hidden, "weight_decay": decay, "orthogonal": dtype},
        {"params": per_class, "weight_decay": decay},
        {"params": plain, "weight_decay": 0.0},
    ]
    if optim.name != "sgd":
        kind = Muon if optim.name == "muon" else torch.optim.AdamW
        return kind(groups, lr, (optim.momentum, optim.beta2), fused=True, capturable=lr.is_cuda)
    optimizer = torch.optim.SGD(groups, lr, optim.momentum, fused=True)
    # Fused SGD leaves these uninitialised if its first step is skipped.
    for parameter in (*hidden, *per_class, *plain):
        optimizer.state[parameter]["momentum_buffer"] = torch.zeros_like(parameter)
    return optimizer


def learning_rate(optim: OptimConfig, step: int, steps: int) -> float:
    """Returns the learning rate of a step, counted from 0. Momentum has no schedule."""
    peak, warmup = float(optim.lr), int(optim.warmup * steps)
    if step < warmup:
        rise = (step + 1) / warmup
        if optim.schedule == "onecycle":
            rise = 1 - (1 - 1 / 25) * _falling_cosine(rise)
        return peak * rise
    if optim.schedule == "constant":
        return peak
    if optim.schedule == "step":
        return peak * optim.decay_factor ** int(step / (optim.decay_every * steps) + 1e-9)
    return peak * _falling_cosine((step - warmup) / (steps - warmup))


def _falling_cosine(progress: float) -> float:
    return (1 + math.cos(math.pi * progress)) / 2


def optimizer_tensors(model: nn.Module, optimizer: torch.optim.Optimizer) -> dict[str, Tensor]:
    """Returns the state by parameter name, so that it does not depend on the order of groups."""
    return {
        f"{name}/{slot}": value
        for name, parameter in model.named_parameters()
        for slot, value in optimizer.state.get(parameter, {}).items()
    }


def load_optimizer_tensors(
    model: nn.Module, optimizer: torch.optim.Optimizer, tensors: dict[str, Tensor]
) -> None:
    parameters = dict(model.named_parameters())
    for key, value in tensors.items():
        name, _, slot = key.partition("/")
        if (parameter := parameters.get(name)) is None:
            continue  # It belongs to the step, or to a layer that only an earlier release had.
        # A fused kernel pairs elements by address, so a slot must have its parameter's layout.
        like = parameter if value.ndim else parameter.new_empty(())
        optimizer.state[parameter][slot] = torch.empty_like(like).copy_(value)
