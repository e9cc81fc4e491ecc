"""Runs the loop on Ray's workers, and again from its checkpoint if one is lost or stalls."""

import time
from collections.abc import Callable, Generator
from contextlib import closing, nullcontext
from dataclasses import dataclass, replace
from typing import Any

import ray
import torch

from raytrain_ocr.config import Config, with_values
from raytrain_ocr.data.splits import PackedData
from raytrain_ocr.errors import RunError
from raytrain_ocr.location import OUTAGE_SECONDS, Location
from raytrain_ocr.orchestration.cluster.connection import node_resources
from raytrain_ocr.orchestration.cluster.launcher import WorkerLost, cause_of, start_launcher
from raytrain_ocr.orchestration.cluster.resources import Layout
from raytrain_ocr.orchestration.lease import Lease
from raytrain_ocr.training.distributed import DistributedContext
from raytrain_ocr.training.loop import fit
from raytrain_ocr.training.material import Examination
from raytrain_ocr.training.report import Report

STOP_SECONDS = 30
NO_NODE_SECONDS = 600
STALL_SECONDS = OUTAGE_SECONDS + 300  # A save may rightly wait out an outage of S3.


@dataclass(frozen=True)
class Job:
    config: Config
    data: PackedData
    run: Location
    layout: Layout
    examination: Examination | None = None
    later_trials: float | None = None
    lease: Lease | None = None  # The driver's, on S3. A worker checks it before each write.

    @property
    def only_device(self) -> torch.device:
        """Of a job with one worker, to which Ray shows no other GPU than its own."""
        return torch.device("cuda", 0) if self.layout.gpus else torch.device("cpu")

    def fit_here(
        self, device: torch.device, should_stop: Callable[[], bool] = lambda: False
    ) -> Generator[Report]:
        torch.set_num_threads(self.layout.threads)
        # The loop sizes its micro-batch to this share of the card's memory.
        config = with_values(self.config, {"cluster.gpus_per_worker": self.layout.gpus or 1})
        group = DistributedContext.current(device)
        with self.lease.enforced() if self.lease else nullcontext():
            yield from fit(
                config, self.data, self.run, group, should_stop, self.examination, self.later_trials
            )


def fit_on_workers(
    job: Job, should_stop: Callable[[], bool] = lambda: False, launcher: Any = None
) -> Generator[Report]:
    """The first rank's reports. Closing the generator frees the workers at once.

    `launcher` is one that has been started for this job's layout already.
    """
    failures, latest, saved_step = 0, Report(0, 0), 0
    while not should_stop():
        fitted = _fitted_to_cluster(job, should_stop)
        attempt = _attempt(fitted, launcher or start_launcher(fitted.layout), should_stop)
        try:
            with closing(attempt) as reports:
                for latest in reports:
                    if latest.saved and latest.saved.step > saved_step:
                        failures, saved_step = 0, latest.saved.step
                    yield latest
            return
        except WorkerLost as loss:
            failures, launcher = failures + 1, None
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


def _attempt(job: Job, launcher: Any, should_stop: Callable[[], bool]) -> Generator[Report]:
    running = launcher.launch.remote(job, launcher)
    answer: Any = None
    stop_by = heard_at = None
    try:
        while stop_by is None or time.monotonic() < stop_by:
            if job.lease:
                job.lease.raise_if_lost()
            if should_stop() and stop_by is None:
                # Workers that have not begun have nothing to save.
                stop_by = time.monotonic() + (STOP_SECONDS if heard_at else 0)
            answer, message = answer or launcher.receive.remote(stop_by is not None), None
            if ray.wait([answer], timeout=2)[0]:  # It may wait for a node, or be frozen.
                answer, message = None, ray.get(answer)
            if isinstance(message, Exception):
                if job.lease:  # A worker may be the first to find it lost.
                    job.lease.check()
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
        raise WorkerLost(cause_of(error)) from None
    finally:
        ray.kill(launcher)
