"""The actor that starts a job's workers. It does not import PyTorch, so it can start early."""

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
from raytrain_ocr.orchestration.cluster.resources import Allocation
from raytrain_ocr.runtime.process import reduce_gc_overhead

if TYPE_CHECKING:
    import torch

    from raytrain_ocr.orchestration.cluster.job import Job
    from raytrain_ocr.training.report import Report

    Message = Report | Heartbeat | Exception

_TRAIN_ENVIRONMENT = {
    # After this time-out, Ray retries silently and for ever. It is long because waiting for another
    # trial's resources or for the autoscaler is not a failure. We retry real failures ourselves.
    "RAY_TRAIN_WORKER_GROUP_START_TIMEOUT_S": str(7 * 24 * 3600),
    "RAY_TRAIN_ENABLE_PREEMPTION_WATCHER": "0",  # It is one more process, and we do not use it.
}


class WorkerLost(Exception):
    """A worker died, stalled or raised an unexpected error. The message is one line."""


def start_launcher(allocation: Allocation) -> Any:
    options: dict[str, Any]
    if allocation.workers == 1:  # It may run on any node, outside the calling trial's resources.
        options = {
            "num_cpus": allocation.cpus,
            "num_gpus": allocation.gpus,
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
    return (
        ray.remote(Launcher).options(max_concurrency=8, **options).remote(allocation.workers == 1)
    )


def cause_of(error: Exception) -> str:
    """Returns the exception's own line from Ray's message, which also holds a traceback."""
    lines = str(error).strip().splitlines()
    raised = (line for line in reversed(lines) if re.match(r"[\w.]+(Error|Exception): ", line))
    return next(raised, lines[-1])[:200]


class Launcher:
    """Owns the TorchTrainer, because killing its owner is the only way to stop one.

    It also passes the reports to the driver, since `ray.train.report` is a barrier that stalls
    every rank. A run with one worker needs no process group, so it trains in this actor. A
    TorchTrainer would start two more processes, one after the other, that each import PyTorch.
    """

    def __init__(self, trains: bool) -> None:
        reduce_gc_overhead()
        # These imports take seconds, so they run now, while the driver is busy with the data.
        import_module("raytrain_ocr.orchestration.cluster.job")
        if trains:
            import_module("raytrain_ocr.runtime.torch_internals").import_compiler()
        else:
            import_module("ray.train.torch")
        self._messages: queue.Queue[Message] = queue.Queue()
        self._unanswered = False
        self._stop = False

    def launch(self, job: Job, launcher: Any) -> str:
        """Runs the workers. Returns the cause if they end before their last report."""
        if job.allocation.workers == 1:
            _work(job, launcher, job.only_device, rank=0)
            return "the worker ended without a result."

        from ray.train import TrainingFailedError, get_context
        from ray.train.torch import get_device
        from ray.train.v2.api.config import FailureConfig, RunConfig, ScalingConfig
        from ray.train.v2.torch.torch_trainer import TorchTrainer

        from raytrain_ocr.orchestration.cluster.process_group import LoopbackTorchConfig

        os.environ.update(_TRAIN_ENVIRONMENT)
        allocation = job.allocation
        filesystem, path = ray_storage(job.folder)
        trainer = TorchTrainer(
            lambda: _work(job, launcher, get_device(), get_context().get_world_rank()),
            # NCCL needs a whole GPU for each rank.
            torch_config=LoopbackTorchConfig(backend="nccl" if allocation.gpus == 1 else "gloo"),
            scaling_config=ScalingConfig(
                num_workers=allocation.workers,
                use_gpu=allocation.gpus > 0,
                resources_per_worker={"CPU": 0} | allocation.per_worker,
            ),
            # The name is new each time. Under a used name, Ray would return the old result.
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
        """Returns whether to stop. With `wait`, blocks until the driver has handled the message."""
        self._messages.put(message)
        if wait:
            self._messages.join()
        return self._stop

    def receive(self, stop: bool) -> Message | None:
        """Returns the next message to the driver, or None after a second without one."""
        self._stop = stop
        if self._unanswered:  # A driver that asks again has finished with the last message.
            self._messages.task_done()
        try:
            message = self._messages.get(timeout=1)
        except queue.Empty:
            message = None
        self._unanswered = message is not None
        return message


def _work(job: Job, launcher: Any, device: torch.device, rank: int) -> None:
    """Runs one rank. The first rank sends its reports and heartbeats to the launcher."""
    sent = None

    def told_to_stop() -> bool:
        """Returns the answer to the previous report, which has had a whole log interval to come."""
        return sent is not None and bool(ray.get(sent))

    # If any rank stalls, the first one waits for it in an all-reduce, and its heartbeat stops.
    beating = heartbeats(partial(launcher.send.remote, wait=False)) if rank == 0 else nullcontext()
    try:
        with beating:
            for report in job.fit_here(device, told_to_stop):
                if rank == 0:
                    told_to_stop()  # This waits, so that reports arrive in order.
                    # A search ranks a trial by this checkpoint, which further steps could delete.
                    # The driver must also have the last report before it sees the workers end.
                    wait = report.saved is not None or report.status != "running"
                    sent = launcher.send.remote(report, wait)
                    if wait:
                        ray.get(sent)
    except (InputError, RunError) as error:  # A restart would not fix these.
        ray.get(launcher.send.remote(error, wait=True))
    except Exception as error:  # It is sent first, because the other ranks fail when this one ends.
        traceback.print_exc()  # This goes to Ray's log of this worker.
        ray.get(launcher.send.remote(WorkerLost(describe(error)), wait=True))
