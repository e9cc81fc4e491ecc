"""The actor that starts a job's workers. It loads before PyTorch does, so it can start early."""

from __future__ import annotations

import os
import queue
import re
import traceback
import uuid
from contextlib import nullcontext
from functools import partial
from importlib import import_module
from typing import TYPE_CHECKING, Any

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from raytrain_ocr.errors import InputError, RunError, describe
from raytrain_ocr.orchestration.cluster.heartbeat import Heartbeat, heartbeats
from raytrain_ocr.orchestration.cluster.ray_files import ray_storage
from raytrain_ocr.orchestration.cluster.resources import Layout
from raytrain_ocr.process import reduce_gc_overhead

if TYPE_CHECKING:
    import torch

    from raytrain_ocr.orchestration.cluster.workers import Job
    from raytrain_ocr.training.report import Report

    Message = Report | Heartbeat | Exception

_TRAIN_ENVIRONMENT = {
    # Ray would retry any failed start for ever, in silence. We retry, and say why; but waiting
    # for another trial's resources or for the autoscaler is no failure.
    "RAY_TRAIN_WORKER_GROUP_START_TIMEOUT_S": str(7 * 24 * 3600),
    "RAY_TRAIN_ENABLE_PREEMPTION_WATCHER": "0",  # One more process to start, which we never ask.
}


class WorkerLost(Exception):
    """Its message is one line."""


def start_launcher(layout: Layout) -> Any:
    options: dict[str, Any]
    if layout.workers == 1:  # Anywhere, and not within the resources of a calling trial.
        options = {
            "num_cpus": layout.cpus,
            "num_gpus": layout.gpus,
            "scheduling_strategy": "DEFAULT",
        }
    else:
        context = ray.get_runtime_context()
        options = {
            "num_cpus": 0,
            "scheduling_strategy": NodeAffinitySchedulingStrategy(
                context.get_node_id(), soft=False
            ),
            # Without an address, Ray Train never frees a stopped run's workers if a second Ray
            # runs on this machine.
            "runtime_env": {"env_vars": {"RAY_ADDRESS": context.gcs_address}},
        }
    return ray.remote(Launcher).options(max_concurrency=8, **options).remote(layout.workers == 1)


def cause_of(error: Exception) -> str:
    """From Ray's account of a failure, which may hold a traceback and then CUDA's advice."""
    lines = str(error).strip().splitlines()
    raised = (line for line in reversed(lines) if re.match(r"[\w.]+(Error|Exception): ", line))
    return next(raised, lines[-1])[:200]


class Launcher:
    """Owns the TorchTrainer, which can be ended in no other way than by killing its owner.

    It also carries the reports, since `ray.train.report` is a barrier that stalls every rank.
    A run of one worker needs no process group, and so trains right here: a TorchTrainer would
    start two more processes, one after the other, that each import PyTorch.
    """

    def __init__(self, trains: bool) -> None:
        reduce_gc_overhead()
        # These take seconds, which may pass while the driver is still busy with the data.
        import_module("raytrain_ocr.orchestration.cluster.workers")
        # The first optimizer would import PyTorch's compiler, even if nothing is compiled.
        import_module("torch._dynamo" if trains else "ray.train.torch")
        self._messages: queue.Queue[Message] = queue.Queue()
        self._unanswered = False
        self._stop = False

    def launch(self, job: Job, launcher: Any) -> str:
        """Returns only if the workers end before the driver has had their last report."""
        if job.layout.workers == 1:
            _work(job, launcher, job.only_device, rank=0)
            return "the worker ended without a result."

        from ray.train import TrainingFailedError, get_context
        from ray.train.torch import TorchConfig, get_device
        from ray.train.v2.api.config import FailureConfig, RunConfig, ScalingConfig
        from ray.train.v2.torch.torch_trainer import TorchTrainer

        os.environ.update(_TRAIN_ENVIRONMENT)
        layout = job.layout
        filesystem, path = ray_storage(job.run)
        trainer = TorchTrainer(
            lambda: _work(job, launcher, get_device(), get_context().get_world_rank()),
            # NCCL needs a card for each rank.
            torch_config=TorchConfig(backend="nccl" if layout.gpus == 1 else "gloo"),
            scaling_config=ScalingConfig(
                num_workers=layout.workers,
                use_gpu=layout.gpus > 0,
                resources_per_worker={"CPU": 0} | layout.per_worker,
            ),
            # A new name each time: under an old one, Ray would hand back the old result.
            run_config=RunConfig(
                uuid.uuid4().hex[:8], path, filesystem, FailureConfig(controller_failure_limit=0)
            ),
        )
        try:
            trainer.fit()
        except TrainingFailedError as error:
            return cause_of(error)
        return "the workers ended without a result."

    def send(self, message: Message, wait: bool) -> bool:
        """Returns whether the workers should stop."""
        self._messages.put(message)
        if wait:
            self._messages.join()
        return self._stop

    def receive(self, stop: bool) -> Message | None:
        self._stop = stop
        if self._unanswered:  # Asking for the next message answers the one before.
            self._messages.task_done()
        try:
            message = self._messages.get(timeout=1)
        except queue.Empty:
            message = None
        self._unanswered = message is not None
        return message


def _work(job: Job, launcher: Any, device: torch.device, rank: int) -> None:
    sent = None

    def told_to_stop() -> bool:
        """The answer to the last report. It is read a log later, so no step waits for it."""
        return sent is not None and bool(ray.get(sent))

    # If any rank stalls, the first one waits for it at the next reduction, and falls silent too.
    beating = heartbeats(partial(launcher.send.remote, wait=False)) if rank == 0 else nullcontext()
    try:
        with beating:
            for report in job.fit_here(device, told_to_stop):
                if rank == 0:
                    told_to_stop()  # Or this report might overtake that one.
                    # A search decides on a score; running on might delete the checkpoint with it.
                    # And the driver must have the last report before it sees the workers end.
                    wait = report.saved is not None or report.status != "running"
                    sent = launcher.send.remote(report, wait)
                    if wait:
                        ray.get(sent)
    except (InputError, RunError) as error:  # Restarting would not mend these.
        ray.get(launcher.send.remote(error, wait=True))
    except Exception as error:  # Sent before this rank ends, which makes the others fail too.
        traceback.print_exc()  # Into Ray's log of this worker.
        ray.get(launcher.send.remote(WorkerLost(describe(error)), wait=True))
