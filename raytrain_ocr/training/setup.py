"""Puts a plan on one rank's device, from the newest checkpoint if there is one."""

import socket
from dataclasses import dataclass, replace

import torch

from raytrain_ocr.checkpoint import OPTIMIZER, WEIGHTS, Checkpoint, Progress
from raytrain_ocr.config import Config
from raytrain_ocr.data.loader import Loader
from raytrain_ocr.models.ctc import kernel_fault
from raytrain_ocr.training.compiling import compile_blocks
from raytrain_ocr.training.group import Group
from raytrain_ocr.training.hardware import prepare_process, resolve_precision
from raytrain_ocr.training.memory import largest_micro_batch
from raytrain_ocr.training.plan import Plan
from raytrain_ocr.training.report import Report
from raytrain_ocr.training.step import Step


@dataclass(frozen=True)
class Setup:
    step: Step
    loader: Loader
    progress: Progress
    report: Report


def set_up(config: Config, plan: Plan, resumed: Checkpoint | None, group: Group) -> Setup:
    device, notes = group.device, []
    prepare_process(device)
    precision = resolve_precision(config.train.precision, device)
    progress = resumed.progress if resumed else Progress()
    if resumed:
        plan.model.load_state_dict(resumed.tensors(WEIGHTS))
        notes.append(f"Resuming from step {progress.step:,}.")
    model = plan.model.to(device, memory_format=torch.channels_last)  # type: ignore[call-overload]

    if device.type == "cuda" and (fault := kernel_fault(device)):
        notes.append(f"Using PyTorch's CTC loss, which is slower, since ours failed: {fault}")

    micro = config.train.micro_batch_size
    if micro == "auto":
        # BatchNorm and dropout depend on it, so a resumed run keeps it unless it has to shrink.
        most = progress.micro_batch_size or config.train.batch_size
        share = config.cluster.gpus_per_worker
        fits = largest_micro_batch(model, plan.longest_labels, precision, most, share)
        micro = min(group.gather(fits))
    loader = plan.loader(micro, group)

    compiled = device.type == "cuda" if config.train.compile == "auto" else config.train.compile
    if compiled and (fault := compile_blocks(model, loader.batch(0).parts[0], precision)):
        compiled = False
        notes.append(f"Training uncompiled, and so slower: {fault}.")

    step = Step(model, config, precision, group)
    if resumed:
        step.load_state(resumed.tensors(OPTIMIZER))
    settings = {
        "device": torch.cuda.get_device_name(device) if device.type == "cuda" else "cpu",
        "workers": group.size,
        "hosts": ", ".join(sorted(set(group.gather(socket.gethostname())))),
        "threads": torch.get_num_threads(),
        "precision": precision,
        "micro_batch_size": micro,
        "compiled": compiled,
        "cudnn_benchmark": torch.backends.cudnn.benchmark,
    }
    texts = {name: str(value) for name, value in settings.items()}
    report = Report(progress.step, plan.steps, notes=tuple(notes), settings=texts)
    return Setup(step, loader, replace(progress, micro_batch_size=micro), report)
