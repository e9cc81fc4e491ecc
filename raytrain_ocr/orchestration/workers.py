"""Runs the loop on the workers of a TorchTrainer, and again from its checkpoint if one is lost."""

import os
import queue
import time
import uuid
from collections.abc import Callable, Generator
from contextlib import closing
from dataclasses import dataclass, replace
from typing import Any

import ray
import torch
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from raytrain_ocr.config import Config, with_values
from raytrain_ocr.data.splits import PackedData
from raytrain_ocr.errors import InputError, RunError
from raytrain_ocr.location import Location
from raytrain_ocr.orchestration.connection import node_resources
from raytrain_ocr.orchestration.resources import Layout
from raytrain_ocr.training.group import Group
from raytrain_ocr.training.loop import fit
from raytrain_ocr.training.report import Report

STOP_SECONDS = 30
NO_NODE_SECONDS = 600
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

    def fit_here(
        self, device: torch.device, should_stop: Callable[[], bool] = lambda: False
    ) -> Generator[Report]:
        torch.set_num_threads(self.layout.threads)
        # The loop sizes its micro-batch to this share of the card's memory.
        config = with_values(self.config, {"cluster.gpus_per_worker": self.layout.gpus or 1})
        return fit(config, self.data, self.run, Group.current(device), should_stop)


class WorkerLost(Exception):
    pass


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
            cause = str(loss).strip().splitlines()[-1][:200]
            yield Report(latest.step, latest.steps, notes=(f"Restarting the workers: {cause}",))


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
    here = NodeAffinitySchedulingStrategy(ray.get_runtime_context().get_node_id(), soft=False)
    options = {"num_cpus": 0, "max_concurrency": 8, "scheduling_strategy": here}
    launcher: Any = ray.remote(Launcher).options(**options).remote()
    running = launcher.launch.remote(job, launcher)
    stop_by = None
    try:
        while stop_by is None or time.monotonic() < stop_by:
            if should_stop() and stop_by is None:
                stop_by = time.monotonic() + STOP_SECONDS
            message = ray.get(launcher.receive.remote(stop_by is not None))
            if isinstance(message, Exception):
                raise message
            if message:
                yield message
                if message.status != "running":
                    return
            elif ray.wait([running], timeout=0)[0]:
                raise WorkerLost(ray.get(running))
            elif (
                job.layout.capacity(node_resources()) < job.layout.workers
                and not job.config.cluster.autoscale
            ):
                raise WorkerLost("a node has left the cluster.")
    except ray.exceptions.RayActorError as error:
        raise WorkerLost(error) from None
    finally:
        ray.kill(launcher)


class Launcher:
    """Owns the TorchTrainer, which can be ended in no other way than by killing its owner.

    It also carries the reports, since `ray.train.report` is a barrier that stalls every rank.
    """

    def __init__(self) -> None:
        self._messages: queue.Queue[Report | Exception] = queue.Queue()
        self._unanswered = False
        self._stop = False

    def launch(self, job: Job, launcher: Any) -> str:
        """Returns only if the workers end before the driver has had their last report."""
        from ray.train import TrainingFailedError
        from ray.train.torch import TorchConfig
        from ray.train.v2.api.config import FailureConfig, RunConfig, ScalingConfig
        from ray.train.v2.torch.torch_trainer import TorchTrainer

        os.environ.update(_TRAIN_ENVIRONMENT)
        layout = job.layout
        filesystem, path = (job.run / "ray").filesystem
        trainer = TorchTrainer(
            lambda: _work(job, launcher),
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
            return str(error)
        return "the workers ended without a result."

    def send(self, message: Report | Exception, wait: bool) -> bool:
        """Returns whether the workers should stop."""
        self._messages.put(message)
        if wait:
            self._messages.join()
        return self._stop

    def receive(self, stop: bool) -> Report | Exception | None:
        self._stop = stop
        if self._unanswered:  # Asking for the next message answers the one before.
            self._messages.task_done()
        try:
            message = self._messages.get(timeout=1)
        except queue.Empty:
            message = None
        self._unanswered = message is not None
        return message


def _work(job: Job, launcher: Any) -> None:
    from ray.train import get_context
    from ray.train.torch import get_device

    sent = None

    def told_to_stop() -> bool:
        """The answer to the last report. It is read a log later, so no step waits for it."""
        return sent is not None and bool(ray.get(sent))

    try:
        for report in job.fit_here(get_device(), told_to_stop):
            if get_context().get_world_rank() == 0:
                told_to_stop()  # Or this report might overtake that one.
                sent = launcher.send.remote(report, wait=report.saved is not None)
                # A search decides on a score; running on might delete the checkpoint that had it.
                if report.saved:
                    ray.get(sent)
    except (InputError, RunError) as error:  # Restarting would not mend these.
        ray.get(launcher.send.remote(error, wait=True))
