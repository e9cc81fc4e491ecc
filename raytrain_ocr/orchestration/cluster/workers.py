"""Runs the training loop on Ray workers, and restarts it if a worker is lost or a node returns."""

import time
from collections.abc import Callable, Generator
from contextlib import closing
from dataclasses import replace
from functools import partial
from typing import Any

import ray

from raytrain_ocr.config import with_values
from raytrain_ocr.errors import NODE_LOST, CaptureFailed, InputError, RunError
from raytrain_ocr.files.location import OUTAGE_SECONDS
from raytrain_ocr.orchestration.cluster.growth import Growth
from raytrain_ocr.orchestration.cluster.job import Job
from raytrain_ocr.orchestration.cluster.launcher import WorkerLost, cause_of, start_launcher
from raytrain_ocr.orchestration.cluster.node_watch import NodeWatch, answering_nodes
from raytrain_ocr.orchestration.cluster.preflight import check_nodes, manifests
from raytrain_ocr.orchestration.cluster.ray_internals import free_resources
from raytrain_ocr.orchestration.cluster.resources import Allocation
from raytrain_ocr.training.report import Report

STOP_SECONDS = 30
RELEASE_SECONDS = 30  # How long Ray may take to free the resources of stopped workers.
STALL_SECONDS = OUTAGE_SECONDS + 300  # A save may be waiting for S3 to come back.


def fit_on_workers(
    job: Job, should_stop: Callable[[], bool] = lambda: False, launcher: Any = None
) -> Generator[Report]:
    """Yields the first rank's reports. Closing the generator frees the workers at once.

    It uses fewer workers while nodes are missing. Each step keeps its samples.

    Args:
        launcher: A `Launcher` that has already been started for this job's allocation.
    """
    cluster, full = job.config.cluster, job.allocation
    # A trial does not give up on the nodes, because its search does that for all trials.
    nodes = NodeWatch(full, cluster, limited=job.later_trials is None)
    growth = Growth(full, partial(_problem_of_nodes, job))
    failures, latest, saved_step = 0, Report(0, 0), 0
    nodes.poll()
    workers = full.workers if cluster.autoscale else max(min(full.workers, nodes.capacity), 1)
    while not should_stop():
        growth.begin(workers)
        sized = replace(job, allocation=replace(full, workers=workers))
        launcher = launcher or start_launcher(sized.allocation)
        try:
            with closing(_attempt(sized, launcher, should_stop, nodes, growth)) as reports:
                for latest in reports:
                    if latest.saved and latest.saved.step > saved_step:
                        failures, saved_step = 0, latest.saved.step
                    if latest.status == "stopped" and not should_stop():  # It stopped to grow.
                        yield replace(latest, status="running")
                    else:
                        yield replace(latest, notes=latest.notes + growth.update(latest))
            if latest.status != "stopped" or should_stop():
                return
        except CaptureFailed as error:
            job = replace(job, config=with_values(job.config, {"train.graph": False}))
            note = f"Restarting the workers without CUDA graphs, and so slower: {error}."
            yield Report(latest.step, latest.steps, notes=(note,))
        except WorkerLost as loss:
            cause = NODE_LOST if nodes.has_just_lost_a_node() else str(loss)
            failures += 1
            if failures > cluster.max_failures:
                raise RunError(f"Workers failed {failures} time(s) in a row: {cause}") from None
            yield Report(latest.step, latest.steps, notes=(f"Restarting the workers: {cause}",))
        launcher, workers = None, growth.workers
        if workers > 1 and not cluster.autoscale:
            workers = _free_workers(replace(full, workers=workers), should_stop)
            if workers < growth.workers:
                note = f"Using {workers} of {full.workers} workers until there is room for more."
                yield Report(latest.step, latest.steps, notes=(note,))


def _free_workers(wanted: Allocation, should_stop: Callable[[], bool]) -> int:
    """Returns how many workers can start without waiting for lost nodes or for other jobs.

    If none can, it returns 1, and that worker waits in Ray's queue.
    """
    deadline = time.monotonic() + RELEASE_SECONDS
    while True:
        there = answering_nodes()
        held = wanted.capacity(list(there.values()))
        free = wanted.capacity([left for id_, left in free_resources().items() if id_ in there])
        if free >= min(wanted.workers, held) or should_stop() or time.monotonic() > deadline:
            return max(min(wanted.workers, free), 1)
        time.sleep(0.2)


def _problem_of_nodes(job: Job, ids: set[str]) -> str | None:
    try:
        check_nodes(job.folder, manifests(job.packs), job.allocation.gpus > 0, only=ids)
    except InputError as error:
        return str(error)
    return None


def _attempt(
    job: Job, launcher: Any, should_stop: Callable[[], bool], nodes: NodeWatch, growth: Growth
) -> Generator[Report]:
    """Runs the workers once. Raises WorkerLost if starting them again could help."""
    # One worker waits in Ray's queue if it has no node, and so do all that an autoscaler serves.
    can_shrink = job.allocation.workers > 1 and not job.config.cluster.autoscale
    running = launcher.launch.remote(job, launcher)
    pending: Any = None  # The ObjectRef of a call to `receive` that has not returned yet.
    stop_by = heard_at = None
    try:
        while stop_by is None or time.monotonic() < stop_by:
            if job.lease:
                job.lease.raise_if_lost()
            nodes.poll()
            nodes.raise_if_given_up()
            if should_stop() and stop_by is None:
                # Workers that have not begun have nothing to save.
                stop_by = time.monotonic() + (STOP_SECONDS if heard_at else 0)
            # A stop for growth has no deadline, so it loses no step however slow they are.
            pending = pending or launcher.receive.remote(stop_by is not None or growth.is_due)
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
            elif can_shrink and nodes.capacity < job.allocation.workers:
                raise WorkerLost(NODE_LOST)
    except ray.exceptions.RayActorError as error:
        raise WorkerLost(cause_of(error)) from None
    finally:
        ray.kill(launcher)
