"""Runs the loop on Ray's workers, and again from its checkpoint if one is lost or stalls."""

import os
import queue
import re
import time
import traceback
import uuid
from collections.abc import Callable, Generator
from contextlib import closing, nullcontext
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import ray
import torch
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from raytrain_ocr.config import Config, with_values
from raytrain_ocr.data.splits import PackedData
from raytrain_ocr.errors import InputError, RunError, describe
from raytrain_ocr.location import OUTAGE_SECONDS, Location
from raytrain_ocr.orchestration.connection import node_resources
from raytrain_ocr.orchestration.heartbeat import Heartbeat, heartbeats
from raytrain_ocr.orchestration.resources import Layout
from raytrain_ocr.training.group import Group
from raytrain_ocr.training.loop import fit
from raytrain_ocr.training.material import Examination
from raytrain_ocr.training.report import Report

STOP_SECONDS = 30
NO_NODE_SECONDS = 600
STALL_SECONDS = OUTAGE_SECONDS + 300  # A save may rightly wait out an outage of S3.
_TRAIN_ENVIRONMENT = {
    # Ray would retry any failed start for ever, in silence. We retry, and say why; but waiting
    # for another trial's resources or for the autoscaler is no failure.
    "RAY_TRAIN_WORKER_GROUP_START_TIMEOUT_S": str(7 * 24 * 3600),
    "RAY_TRAIN_ENABLE_PREEMPTION_WATCHER": "0",  # One more process to start, which we never ask.
}


@dataclass(frozen=True)
class Job:
    config: Config
    data: PackedData
    run: Location
    layout: Layout
    examination: Examination | None = None
    later_trials: float | None = None

    def fit_here(
        self, device: torch.device, should_stop: Callable[[], bool] = lambda: False
    ) -> Generator[Report]:
        torch.set_num_threads(self.layout.threads)
        # The loop sizes its micro-batch to this share of the card's memory.
        config = with_values(self.config, {"cluster.gpus_per_worker": self.layout.gpus or 1})
        group = Group.current(device)
        return fit(
            config, self.data, self.run, group, should_stop, self.examination, self.later_trials
        )


class WorkerLost(Exception):
    """Its message is one line."""


Message = Report | Heartbeat | Exception


def fit_on_workers(job: Job, should_stop: Callable[[], bool] = lambda: False) -> Generator[Report]:
    """The first rank's reports. Closing the generator frees the workers at once."""
    failures, latest, saved_step = 0, Report(0, 0), 0
    while not should_stop():
        try:
            with closing(_attempt(_fitted_to_cluster(job, should_stop), should_stop)) as reports:
                for latest in reports:
                    if latest.saved and latest.saved.step > saved_step:
                        failures, saved_step = 0, latest.saved.step
                    yield latest
            return
        except WorkerLost as loss:
            failures += 1
            if failures > job.config.cluster.max_failures:
                raise RunError(f"Workers failed {failures} time(s) in a row: {loss}") from None
            yield Report(latest.step, latest.steps, notes=(f"Restarting the workers: {loss}",))


def _fitted_to_cluster(job: Job, should_stop: Callable[[], bool]) -> Job:
    """Fewer workers if nodes were lost. They make the same updates, only more slowly."""
    if job.config.cluster.autoscale:
        return job
    deadline = time.monotonic() + NO_NODE_SECONDS
    while not (capacity := job.layout.capacity(node_resources())) and not should_stop():
        if time.monotonic() > deadline:
            raise RunError("No node is left that can hold a worker. Add one, and run it again.")
        time.sleep(1)
    return replace(job, layout=replace(job.layout, workers=min(job.layout.workers, capacity)))


def _attempt(job: Job, should_stop: Callable[[], bool]) -> Generator[Report]:
    launcher: Any = ray.remote(Launcher).options(max_concurrency=8, **_placement(job)).remote()
    running, answer = launcher.launch.remote(job, launcher), None
    stop_by = heard_at = None
    try:
        while stop_by is None or time.monotonic() < stop_by:
            if should_stop() and stop_by is None:
                # Workers that have not begun have nothing to save.
                stop_by = time.monotonic() + (STOP_SECONDS if heard_at else 0)
            answer, message = answer or launcher.receive.remote(stop_by is not None), None
            if ray.wait([answer], timeout=2)[0]:  # It may wait for a node, or be frozen.
                answer, message = None, ray.get(answer)
            if isinstance(message, Exception):
                raise message
            if isinstance(message, Report):
                yield message
                if message.status != "running":
                    return
            if message:
                heard_at = time.monotonic()
            elif ray.wait([running], timeout=0)[0]:
                raise WorkerLost(ray.get(running))
            elif heard_at and time.monotonic() - heard_at > STALL_SECONDS:
                raise WorkerLost(f"they have made no progress for {STALL_SECONDS:,} s.")
            elif (
                job.layout.capacity(node_resources()) < job.layout.workers
                and not job.config.cluster.autoscale
            ):
                raise WorkerLost("a node has left the cluster.")
    except ray.exceptions.RayActorError as error:
        raise WorkerLost(_cause(error)) from None
    finally:
        ray.kill(launcher)


def _placement(job: Job) -> dict[str, Any]:
    if job.layout.workers == 1:  # Anywhere, and not within the resources of a calling trial.
        cpus, gpus = job.layout.cpus, job.layout.gpus
        return {"num_cpus": cpus, "num_gpus": gpus, "scheduling_strategy": "DEFAULT"}
    here = NodeAffinitySchedulingStrategy(ray.get_runtime_context().get_node_id(), soft=False)
    return {"num_cpus": 0, "scheduling_strategy": here}


def _cause(error: Exception) -> str:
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

    def __init__(self) -> None:
        self._messages: queue.Queue[Message] = queue.Queue()
        self._unanswered = False
        self._stop = False

    def launch(self, job: Job, launcher: Any) -> str:
        """Returns only if the workers end before the driver has had their last report."""
        if job.layout.workers == 1:
            device = torch.device("cuda", 0) if job.layout.gpus else torch.device("cpu")
            _work(job, launcher, device, rank=0)
            return "the worker ended without a result."

        from ray.train import TrainingFailedError, get_context
        from ray.train.torch import TorchConfig, get_device
        from ray.train.v2.api.config import FailureConfig, RunConfig, ScalingConfig
        from ray.train.v2.torch.torch_trainer import TorchTrainer

        os.environ.update(_TRAIN_ENVIRONMENT)
        layout = job.layout
        filesystem, path = (job.run / "ray").filesystem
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
            return _cause(error)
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
