"""One update. Loss, gradient norm and the decision to skip all stay on the device."""

import gc
import math
from collections.abc import Callable
from contextlib import nullcontext

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from raytrain_ocr.config import Config
from raytrain_ocr.data.loading.augment import augment
from raytrain_ocr.data.loading.loader import Batch, MicroBatch
from raytrain_ocr.models.recognizer import Recognizer
from raytrain_ocr.training.distributed import DistributedContext
from raytrain_ocr.training.ema import Ema
from raytrain_ocr.training.hardware import autocast, seed_device
from raytrain_ocr.training.optim import build_optimizer, load_optimizer_tensors, optimizer_tensors

INITIAL_LOSS_SCALE = 2.0**10
LOSS_SCALE_PATIENCE = 1000


class Step:
    def __init__(
        self,
        model: Recognizer,
        config: Config,
        precision: str,
        group: DistributedContext,
        refine_after: float = math.inf,
    ) -> None:
        self.refine_after = refine_after  # The number of steps before the stage of `train.refine`.
        self.use_ctc_kernels = False  # AcceleratedStep turns them on after it has checked them.
        self.model, self.config, self.precision, self.group = model, config, precision, group
        self.lr = torch.tensor(config.optim.lr, device=group.device)
        self.optimizer = build_optimizer(model, config.optim, self.lr)
        self.average = Ema(model, config.train.ema)
        self.lap: Callable[[str], None] = lambda phase: None  # Told when each phase has ended.
        self.parallel: DistributedDataParallel | None = None
        self.wrap_ddp()
        self.loss_scale = torch.tensor(1.0, device=group.device)
        self.steps_at_this_scale = torch.tensor(0.0, device=group.device)
        if self._scales:
            self.loss_scale.fill_(INITIAL_LOSS_SCALE)
        self._norms = [m for m in model.modules() if isinstance(m, nn.modules.batchnorm._BatchNorm)]
        self.statistics = [b for m in self._norms for b in m.buffers() if b.is_floating_point()]

    def __call__(self, batch: Batch, step: int, lr: float) -> Tensor:
        """Returns the loss, the gradient's norm, and 1 if the update was skipped."""
        self.prepare(step, lr)
        return self.compute(batch.parts, self.refines(step))

    def refines(self, step: int) -> bool:
        """Returns whether this step, counted from 0, uses the loss of `train.refine`."""
        return step + 1 > self.refine_after

    def wrap_ddp(self) -> None:
        """Done again after a backward pass has broken off, which leaves a reduction half made."""
        if self.group.size == 1:
            return
        self.parallel = None
        gc.collect()  # The old wrapper's hooks go with it.
        self.parallel = DistributedDataParallel(
            self.model, broadcast_buffers=False, gradient_as_bucket_view=True
        )
        # It would time every hundredth step, which cannot be done while one is being recorded.
        self.parallel._set_ddp_runtime_logging_sample_rate(2**31 - 1)

    def prepare(self, step: int, lr: float) -> None:
        """The host's part: all that differs from one step to the next, the batch aside."""
        self._enter_training()
        seed = np.random.SeedSequence([self.config.seed, 2, step, self.group.rank])
        seed_device(int(seed.generate_state(1)[0]), self.group.device)
        self.lr.fill_(lr)

    def compute(self, parts: list[MicroBatch], refine: bool = False) -> Tensor:
        """The device's part. It is the same work at every step, and so can be recorded."""
        statistics = self._flat_statistics()
        # Any constant that keeps fp16 in range would do here: the exact divisor follows.
        factor = self.loss_scale / self.config.train.batch_size
        total, units, broken_statistics = self.group.sum(self._backward(parts, factor, refine))
        loss, divisor = total / units, factor * units / self.group.size
        gradients = [p.grad for p in self.model.parameters() if p.grad is not None]
        norm = nn.utils.get_total_norm(gradients, foreach=True) / divisor
        # These come from reduced values, so all ranks decide alike.
        skip = ~(loss + norm + broken_statistics).isfinite()
        if self.config.optim.clip:
            divisor = divisor * (norm / self.config.optim.clip).clamp(min=1)

        self._update(divisor, skip)
        self._restore_statistics(statistics, skip)
        self.average.update(skip)
        if self._scales:
            self._adapt_loss_scale(skip, overflowed=skip & loss.isfinite())
        self.lap("optimizer")
        return torch.stack([loss, norm, skip.float()])

    def state(self) -> dict[str, Tensor]:
        """What a resumed run needs beside the weights."""
        return optimizer_tensors(self.model, self.optimizer) | self._own_state()

    def load_state(self, tensors: dict[str, Tensor]) -> None:
        for name, tensor in self._own_state().items():
            tensor.copy_(tensors.get(name, tensor))  # The precision may have changed.
        load_optimizer_tensors(self.model, self.optimizer, tensors)

    def changing_tensors(self) -> list[Tensor]:
        own = [self.loss_scale, self.steps_at_this_scale, *self.average.tensors()]
        slots = optimizer_tensors(self.model, self.optimizer)
        return [*self.model.state_dict().values(), *slots.values(), *own]

    def _own_state(self) -> dict[str, Tensor]:
        scaling = {"loss_scale": self.loss_scale, "steps_at_this_scale": self.steps_at_this_scale}
        return (scaling if self._scales else {}) | self.average.state()

    @property
    def _scales(self) -> bool:
        return self.precision == "fp16"

    def _enter_training(self) -> None:
        if not self.model.training:
            self.model.train()
        for norm in self._norms:
            norm.training = not self.config.train.freeze_batch_norm

    def _backward(self, parts: list[MicroBatch], factor: Tensor, refine: bool) -> Tensor:
        sums = torch.zeros(2, device=self.group.device)
        for index, part in enumerate(parts, start=1):
            images = augment(part.images, part.draws, self.config.data.augment)
            self.lap("data")
            # Gradients are reduced once a step, while the last backward pass is running.
            local = self.parallel is not None and index < len(parts)
            with self.parallel.no_sync() if self.parallel and local else nullcontext():
                with autocast(self.precision, self.group.device):
                    loss = (self.parallel or self.model)(
                        images, part.labels, refine=refine, use_kernels=self.use_ctc_kernels
                    )
                self.lap("forward")
                (loss.total * factor).backward()
                self.lap("backward")
            sums += torch.stack(loss).detach()
        # A variance can overflow while the loss stays finite. Times 0, only that shows.
        return torch.cat([sums, (self._flat_statistics() * 0).sum()[None]])

    def _update(self, divisor: Tensor, skip: Tensor) -> None:
        # The attributes by which GradScaler has a fused optimizer unscale and skip by itself.
        vars(self.optimizer).update(grad_scale=divisor, found_inf=skip.float())
        self.optimizer.step()
        self.optimizer.zero_grad()

    def _flat_statistics(self) -> Tensor:
        return torch.cat(self.statistics or [self.loss_scale.new_zeros(1)])

    def _restore_statistics(self, before: Tensor, skip: Tensor) -> None:
        """BatchNorm learns in the forward pass, which skipping the update does not undo."""
        if self.statistics:
            kept = torch.where(skip, before, self._flat_statistics())
            torch._foreach_copy_(self.statistics, kept.split([len(s) for s in self.statistics]))

    def _adapt_loss_scale(self, skip: Tensor, overflowed: Tensor) -> None:
        self.steps_at_this_scale.add_(1).mul_(~skip)
        grow = self.steps_at_this_scale >= LOSS_SCALE_PATIENCE
        self.loss_scale.mul_((1 + grow.float()) / (1 + overflowed.float()))
        self.steps_at_this_scale.mul_(~grow)
