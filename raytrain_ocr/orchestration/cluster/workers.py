"""Runs the training loop on Ray workers, and restarts it if a worker is lost or stalls."""

import time
from collections.abc import Callable, Generator
from contextlib import closing, nullcontext
from dataclasses import dataclass, field, replace
from typing import Any

import ray
import torch

from raytrain_ocr.config import Config, with_values
from raytrain_ocr.data.splits import PackedData
from raytrain_ocr.errors import RunError
from raytrain_ocr.location import OUTAGE_SECONDS, Location
from raytrain_ocr.orchestration.cluster.connection import node_resources
from raytrain_ocr.orchestration.cluster.launcher import WorkerLost, cause_of, start_launcher
from raytrain_ocr.orchestration.cluster.resources import Allocation
from raytrain_ocr.orchestration.lease import Lease
from raytrain_ocr.training.distributed import DistributedContext
from raytrain_ocr.training.plan import WorkerCache
from raytrain_ocr.training.report import Report
from raytrain_ocr.training.trainer import fit

STOP_SECONDS = 30
NO_NODE_SECONDS = 600
STALL_SECONDS = OUTAGE_SECONDS + 300  # A save may be waiting for S3 to come back.


@dataclass(frozen=True)
class Job:
    """Everything that a worker needs. The driver makes it, and Ray sends a copy to each worker."""

    config: Config
    packs: PackedData
    folder: Location
    allocation: Allocation
    cache: WorkerCache = field(default_factory=WorkerCache)
    later_trials: float | None = None  # See `fit`.
    lease: Lease | None = None  # The driver's lease on S3. A worker checks it before each write.

    @property
    def only_device(self) -> torch.device:
        """The device of a job with one worker. Ray shows that worker no GPU but its own."""
        return torch.device("cuda", 0) if self.allocation.gpus else torch.device("cpu")

    def enter_worker(self, device: torch.device) -> DistributedContext:
        """Limits this process to the job's threads, and returns its rank and share of a GPU."""
        torch.set_num_threads(self.allocation.threads)
        return DistributedContext.current(device, gpu_share=self.allocation.gpus or 1)

    def fit_here(
        self, device: torch.device, should_stop: Callable[[], bool] = lambda: False
    ) -> Generator[Report]:
        """Runs the loop in this process, as one rank."""
        dist = self.enter_worker(device)
        config = with_values(self.config, {"cluster.gpus_per_worker": dist.gpu_share})
        with self.lease.enforced() if self.lease else nullcontext():
            yield from fit(
                config,
                self.packs,
                self.folder,
                dist,
                should_stop,
                self.cache,
                self.later_trials,
            )


def fit_on_workers(
    job: Job, should_stop: Callable[[], bool] = lambda: False, launcher: Any = None
) -> Generator[Report]:
    """Yields the first rank's reports. Closing the generator frees the workers at once.

    Args:
        launcher: A `Launcher` that has already been started for this job's allocation.
    """
    failures, latest, saved_step = 0, Report(0, 0), 0
    while not should_stop():
        fitted = _fitted_to_cluster(job, should_stop)
        attempt = _attempt(fitted, launcher or start_launcher(fitted.allocation), should_stop)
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
    """Returns the job with fewer workers if nodes were lost. Each step keeps its samples."""
    if job.config.cluster.autoscale:
        return job
    deadline = time.monotonic() + NO_NODE_SECONDS
    while not (capacity := job.allocation.capacity(node_resources())) and not should_stop():
        if time.monotonic() > deadline:
            raise RunError("No node is left that can hold a worker. Add one, and run it again.")
        time.sleep(1)
    return replace(
        job, allocation=replace(job.allocation, workers=min(job.allocation.workers, capacity))
    )


def _attempt(job: Job, launcher: Any, should_stop: Callable[[], bool]) -> Generator[Report]:
    """Runs the workers once. Raises WorkerLost if starting them again could help."""
    running = launcher.launch.remote(job, launcher)
    pending: Any = None  # The ObjectRef of a call to `receive` that has not returned yet.
    stop_by = heard_at = None
    try:
        while stop_by is None or time.monotonic() < stop_by:
            if job.lease:
                job.lease.raise_if_lost()
            if should_stop() and stop_by is None:
                # Workers that have not begun have nothing to save.
                stop_by = time.monotonic() + (STOP_SECONDS if heard_at else 0)
            pending = pending or launcher.receive.remote(stop_by is not None)
            message = None
            if ray.wait([pending], timeout=2)[0]:  # The launcher may have no node, or be frozen.
                message = ray.get(pending)
                pending = None
            if isinstance(message, Exception):
                if job.lease:  # A worker may have noticed first that the lease is lost.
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
                job.allocation.capacity(node_resources()) < job.allocation.workers
                and not job.config.cluster.autoscale
            ):
                raise WorkerLost("a node has left the cluster.")
    except ray.exceptions.RayActorError as error:
        raise WorkerLost(cause_of(error)) from None
    finally:
        ray.kill(launcher)
