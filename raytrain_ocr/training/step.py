"""One optimizer step. The loss, the gradient norm and the decision to skip stay on the device."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from raytrain_ocr.config import Config
from raytrain_ocr.data.loading.augment import augment
from raytrain_ocr.data.loading.loader import Batch, MicroBatch
from raytrain_ocr.networks.network import Network
from raytrain_ocr.runtime.torch_internals import disable_ddp_timing, foreach_copy_
from raytrain_ocr.training.distributed import DistributedContext
from raytrain_ocr.training.ema import Ema
from raytrain_ocr.training.hardware import autocast, seed_device
from raytrain_ocr.training.optim import build_optimizer, load_optimizer_tensors, optimizer_tensors
from raytrain_ocr.training.rehearsal import Rehearsal

# Dynamic loss scaling for fp16 (Micikevicius et al., 2017; https://arxiv.org/abs/1710.03740).
INITIAL_LOSS_SCALE = 2.0**10
LOSS_SCALE_GROWTH_INTERVAL = 1000


class StepResult(NamedTuple):
    """Scalar tensors on the device. Reading one makes the host wait for the step."""

    loss: Tensor
    gradient_norm: Tensor  # Before clipping.
    skipped: Tensor  # 1 if something was NaN or infinite, so the weights did not change; else 0.


class Step:
    """Forward, backward and update, with gradient accumulation, AMP and data parallelism.

    A step has two parts. `prepare` runs on the host. `compute` only launches work on the device,
    and is the same at every step, so a CUDA graph can capture it.
    """

    def __init__(
        self,
        model: Network,
        config: Config,
        precision: str,
        dist: DistributedContext,
        refine_after: float = math.inf,
        rehearsal: Rehearsal | None = None,
    ) -> None:
        """`refine_after` is the number of steps before the stage that `train.refine` sets."""
        self.model, self.precision, self.dist = model, precision, dist
        self._train, self._clip = config.train, config.optim.clip
        self._seed, self.strength = config.seed, config.data.strength
        self._refine_after, self._rehearsal = refine_after, rehearsal
        self.compiles_augmentation = False  # AcceleratedStep turns it on after it has checked it.
        self.lap: Callable[[str], None] = lambda phase: None  # `bench` times each phase with it.

        self.lr = torch.tensor(float(config.optim.lr), device=dist.device)
        self.optimizer = build_optimizer(model, config.optim, self.lr, precision)
        self.ema = Ema(model, config.train.ema)
        self.ddp: DistributedDataParallel | None = None
        if dist.world_size > 1:
            self.ddp = DistributedDataParallel(
                model, broadcast_buffers=False, gradient_as_bucket_view=True
            )
            disable_ddp_timing(self.ddp)

        self._scales_loss = precision == "fp16"
        loss_scale = INITIAL_LOSS_SCALE if self._scales_loss else 1.0
        self.loss_scale = torch.tensor(loss_scale, device=dist.device)
        self.steps_at_this_scale = torch.tensor(0.0, device=dist.device)
        kinds = nn.BatchNorm1d | nn.BatchNorm2d
        self._bn_layers = [module for module in model.modules() if isinstance(module, kinds)]
        self.bn_buffers = [b for m in self._bn_layers for b in m.buffers() if b.is_floating_point()]

    def __call__(self, batch: Batch, step: int, lr: float) -> StepResult:
        """Trains on one batch. `step` counts from 0."""
        self.prepare(batch, step, lr)
        self.model.refines = self.refines(step)
        return StepResult(*self.compute(batch.parts).unbind())

    def prepare(self, batch: Batch, step: int, lr: float) -> None:
        """Sets the rehearsal's lines, the training mode, the random seed and the learning rate."""
        if self._rehearsal:
            with autocast(self.precision, self.dist.device):
                self._rehearsal.prepare(batch.rehearsed)
        if not self.model.training:
            self.model.train()
        for layer in self._bn_layers:
            layer.training = not self._train.freeze_batch_norm
        seed = np.random.SeedSequence([self._seed, 2, step, self.dist.rank])
        seed_device(int(seed.generate_state(1)[0]), self.dist.device)
        self.lr.fill_(lr)

    def compute(self, parts: list[MicroBatch]) -> Tensor:
        """Runs forward and backward, and updates the weights unless something is not finite.

        Returns:
            The fields of `StepResult`, as one tensor of shape (3,).
        """
        bn_before = self._flat_bn_buffers()
        # The gradient is divided by the exact number of targets below, once that is known. Until
        # then, any constant that keeps fp16 in range will do.
        loss_multiplier = self.loss_scale / self._train.batch_size
        sums = self._forward_backward(parts, loss_multiplier)
        if self._rehearsal:
            self._rehearsal.keep_other_classes()
        total_loss, num_targets, bn_check = self.dist.all_reduce(sums)
        loss = total_loss / num_targets
        # DDP has averaged the gradients, so they are divided by the world size already.
        grad_divisor = loss_multiplier * num_targets / self.dist.world_size
        gradients = [p.grad for p in self.model.parameters() if p.grad is not None]
        norm = nn.utils.get_total_norm(gradients, foreach=True) / grad_divisor

        # Skip the update if anything is NaN or infinite. These values are the same on all ranks,
        # so all of them skip together.
        skip = ~(loss + norm + bn_check).isfinite()
        if self._clip:  # Clip by enlarging the divisor, which saves a pass over the gradients.
            grad_divisor = grad_divisor * (norm / self._clip).clamp(min=1)
        # A fused optimizer unscales and skips by these two attributes, as it does for GradScaler.
        vars(self.optimizer).update(grad_scale=grad_divisor, found_inf=skip.float())
        self.optimizer.step()
        self.optimizer.zero_grad()

        self._restore_bn_buffers(bn_before, skip)
        self.ema.update(skip)
        if self._scales_loss:
            self._update_loss_scale(skip, overflowed=skip & loss.isfinite())
        self.lap("optimizer")
        return torch.stack([loss, norm, skip.float()])

    def refines(self, step: int) -> bool:
        """Returns whether this step, counted from 0, uses the loss of `train.refine`."""
        return step + 1 > self._refine_after

    @contextmanager
    def checkpoint_weights(self) -> Iterator[None]:
        """Gives every rank the weights of a checkpoint: the EMA, with rank 0's BatchNorm."""
        self.dist.broadcast(self.bn_buffers)
        with self.ema.applied():
            self.dist.broadcast(self.bn_buffers)
            yield

    def state(self) -> dict[str, Tensor]:
        """Returns what a resumed run needs in addition to the weights."""
        return optimizer_tensors(self.model, self.optimizer) | self._own_state()

    def load_state(self, tensors: dict[str, Tensor]) -> None:
        for name, tensor in self._own_state().items():
            tensor.copy_(tensors.get(name, tensor))  # It is absent if the precision has changed.
        load_optimizer_tensors(self.model, self.optimizer, tensors)

    def changing_tensors(self) -> list[Tensor]:
        """Returns every tensor that a step changes, so that a caller can undo a step."""
        own = [self.loss_scale, self.steps_at_this_scale, *self.ema.tensors()]
        slots = optimizer_tensors(self.model, self.optimizer)
        return [*self.model.state_dict().values(), *slots.values(), *own]

    def _own_state(self) -> dict[str, Tensor]:
        scaling = {"loss_scale": self.loss_scale, "steps_at_this_scale": self.steps_at_this_scale}
        base = self._rehearsal.state() if self._rehearsal else {}
        return (scaling if self._scales_loss else {}) | self.ema.state() | base

    def _forward_backward(self, parts: list[MicroBatch], loss_multiplier: Tensor) -> Tensor:
        """Accumulates the gradient. Returns the summed loss, the targets and a BatchNorm check."""
        sums = torch.zeros(2, device=self.dist.device)
        for index, part in enumerate(parts, start=1):
            images = augment(part.images, part.draws, self.strength, self.compiles_augmentation)
            self.lap("data")
            # DDP reduces the gradients once a step, during the last backward pass.
            with self.ddp.no_sync() if self.ddp and index < len(parts) else nullcontext():
                with autocast(self.precision, self.dist.device), self.model.sharing_weights():
                    total, num_targets = (self.ddp or self.model)(images, part.labels)
                    if self._rehearsal:
                        total = total + self._rehearsal.loss(*part.rehearsal)
                self.lap("forward")
                (total * loss_multiplier).backward()
                self.lap("backward")
            sums += torch.stack([total, num_targets]).detach()
        # BatchNorm's running variance can overflow while the loss stays finite. Multiplying by 0
        # keeps only NaN and inf, so a finite buffer adds nothing.
        return torch.cat([sums, (self._flat_bn_buffers() * 0).sum()[None]])

    def _flat_bn_buffers(self) -> Tensor:
        return torch.cat(self.bn_buffers or [self.loss_scale.new_zeros(1)])

    def _restore_bn_buffers(self, before: Tensor, skip: Tensor) -> None:
        """BatchNorm updates its buffers in the forward pass, so a skipped step must undo that."""
        if self.bn_buffers:
            kept = torch.where(skip, before, self._flat_bn_buffers())
            foreach_copy_(self.bn_buffers, kept.split([len(b) for b in self.bn_buffers]))

    def _update_loss_scale(self, skip: Tensor, overflowed: Tensor) -> None:
        """Halves the scale after an overflow, and doubles it after many steps without a skip."""
        self.steps_at_this_scale.add_(1).mul_(~skip)
        grow = self.steps_at_this_scale >= LOSS_SCALE_GROWTH_INTERVAL
        self.loss_scale.mul_((1 + grow.float()) / (1 + overflowed.float()))
        self.steps_at_this_scale.mul_(~grow)
