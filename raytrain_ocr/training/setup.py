"""Puts a plan on one rank's device, from the newest checkpoint if there is one."""

import math
import socket
from dataclasses import dataclass, replace

import torch

from raytrain_ocr.checkpoint import OPTIMIZER, WEIGHTS, Checkpoint, Progress
from raytrain_ocr.config import Config
from raytrain_ocr.data.loading.loader import Loader
from raytrain_ocr.timing import Stopwatch
from raytrain_ocr.training.acceleration.accelerated_step import AcceleratedStep
from raytrain_ocr.training.acceleration.memory import largest_micro_batch
from raytrain_ocr.training.distributed import DistributedContext
from raytrain_ocr.training.hardware import common_precision, resolve_precision
from raytrain_ocr.training.plan import Plan
from raytrain_ocr.training.step import Step


@dataclass(frozen=True)
class Setup:
    step: Step
    update: AcceleratedStep
    loader: Loader
    progress: Progress
    settings: dict[str, str]  # What each `auto` came to.
    notes: list[str]
    watch: Stopwatch

    def take_notes(self) -> tuple[str, ...]:
        taken, self.notes[:] = tuple(self.notes), []
        return taken


def set_up(
    config: Config, plan: Plan, resumed: Checkpoint | None, group: DistributedContext
) -> Setup:
    """Call `prepare_process` first."""
    device, notes, watch = group.device, [], Stopwatch()
    on_gpu = device.type == "cuda"
    precision = common_precision(group.gather(resolve_precision(config.train.precision, device)))
    progress = resumed.progress if resumed else Progress()
    if resumed:
        plan.model.load_state_dict(resumed.tensors(WEIGHTS))
        notes.append(f"Resuming from step {progress.step:,}.")
    model = plan.model.to(device, memory_format=torch.channels_last)  # type: ignore[call-overload]

    graphed = on_gpu and config.train.graph and group.can_be_recorded
    graphed = all(group.gather(graphed))  # Ranks record together, or not at all.

    micro = config.train.micro_batch_size
    if micro == "auto":
        # BatchNorm and dropout depend on it, so a resumed run keeps it unless it has to shrink.
        most = progress.micro_batch_size or config.train.batch_size
        card = config.cluster.gpus_per_worker
        # Graphs keep their memory to themselves, and a plain step must still fit beside them.
        share = (1 if card == "auto" else card) / (2 if graphed else 1)
        longest = plan.material.examination.audit.longest_labels
        fits = largest_micro_batch(model, longest, precision, most, share)
        micro = min(group.gather(fits))
    loader = plan.loader(micro, group)

    refine_after = plan.steps * (1 - config.train.refine) if config.train.refine else math.inf
    step = Step(
        model,
        config.model_copy(update={"model": plan.config.model}),
        precision,
        group,
        refine_after,
    )
    if resumed:
        step.load_state(resumed.tensors(OPTIMIZER))
    settings = {
        "device": torch.cuda.get_device_name(device) if on_gpu else "cpu",
        "workers": group.size,
        "hosts": ", ".join(sorted(set(group.gather(socket.gethostname())))),
        "threads": torch.get_num_threads(),
        "precision": precision,
        "micro_batch_size": micro,
        "direction": model.vocab.direction,
        "rotate_tall": model.image.rotation_ratio,
        "cudnn_benchmark": torch.backends.cudnn.benchmark,
    }
    update = AcceleratedStep(step, graphed, notes, watch)
    texts = {name: str(value) for name, value in settings.items()} | update.settings
    progress = replace(progress, micro_batch_size=micro)
    return Setup(step, update, loader, progress, texts, notes, watch)
