"""Predicts parts on a Ray cluster, with a pool of actors on every GPU or CPU.

Ray Data does not suit this. It cannot read from an iterator of the driver, and it waits for ever
for a result whose node has died.
"""

import logging
import math
from collections import deque
from collections.abc import Iterator
from contextlib import closing
from itertools import count, islice
from typing import Any

import ray
from ray.exceptions import RayError, RayTaskError

from raytrain_ocr.config import load_config
from raytrain_ocr.config.schema import ClusterConfig
from raytrain_ocr.errors import InputError, RunError, describe, first_line
from raytrain_ocr.files.location import Location
from raytrain_ocr.inference.bulk.part_predictor import Layout, PortableModel, predict_part
from raytrain_ocr.inference.bulk.parts import FEWEST, Backlog, FinishedPart, Part
from raytrain_ocr.inference.engine import Engine
from raytrain_ocr.orchestration.cluster.connection import connected, node_resources
from raytrain_ocr.orchestration.cluster.preflight import check_readers
from raytrain_ocr.orchestration.cluster.resources import Allocation, allocate, uses_gpu
from raytrain_ocr.runtime.process import reduce_gc_overhead

log = logging.getLogger(__name__)

PARTS_PER_ACTOR = 2  # An actor works on one part and has the next.
POLL_SECONDS = 2
QUIET_POLLS = 60  # After so many without a finished part, the user is told what may be wrong.
_RESUME = "What is finished has been saved, and the same command resumes it."


def predict_on_cluster(
    address: str, model: PortableModel, layout: Layout, backlog: Backlog, probes: list[Location]
) -> Iterator[FinishedPart]:
    """Yields each part of the backlog once, in any order. `probes` are files that nodes need."""
    with connected(address, for_ray_train=False):
        cluster = _cluster_settings(model)
        share = _allocate(cluster, backlog.left, model.leaves_gpu_idle)
        check_readers(share, probes)
        workers, each = share.concurrency, f"{share.cpus:g} CPU(s)"
        each += f" and {share.gpus:g} GPU" * bool(share.gpus)
        log.info(f"Starting {workers} worker(s), each with {each}.")
        with closing(_Pool(share, cluster, model, layout)) as pool:
            for finished in pool.predict(backlog.parts(workers)):
                backlog.adapt(finished, workers)
                yield finished


def _cluster_settings(model: PortableModel) -> ClusterConfig:
    """A cluster describes itself in RAYTRAIN_OCR_DEFAULTS. The model's own device comes first."""
    cluster = load_config().cluster
    device = cluster.device if model.device == "auto" else model.device
    return cluster.model_copy(update={"device": device, "workers": 1})


def _allocate(cluster: ClusterConfig, images: int, small: bool) -> Allocation:
    """The actors are independent, so they are placed like the trials of a search."""
    nodes = node_resources()
    try:
        return allocate(cluster, nodes, trials=math.ceil(images / FEWEST), small=small)
    except InputError:
        kind = "GPU" if uses_gpu(cluster, nodes) else "CPU"
        raise InputError(f"No node of the cluster has a {kind} for a worker.") from None


class _Pool:
    """Only an actor that has answered gets parts, so none waits for an actor that has no node."""

    def __init__(
        self, share: Allocation, cluster: ClusterConfig, model: PortableModel, layout: Layout
    ) -> None:
        self._share, self._autoscale = share, cluster.autoscale
        self._task = [ray.put((model, layout))]  # In a list, it is fetched only when it is needed.
        # The limit on restarts ends a job in which a part kills every worker.
        kind: Any = ray.remote(_Actor).options(
            num_cpus=share.cpus, num_gpus=share.gpus, max_restarts=cluster.max_failures
        )
        self._actors = [kind.remote(share.gpus) for _ in range(share.concurrency)]
        self._calls: dict[Any, tuple[Any, Part | None]] = {}  # Their actors and parts.

    def predict(self, parts: Iterator[Part]) -> Iterator[FinishedPart]:
        for actor in self._actors * PARTS_PER_ACTOR:
            self._ask_for_answer(actor)
        waiting = deque(islice(parts, 1))
        with_room = deque[Any]()
        while waiting or any(part for _, part in self._calls.values()):
            while waiting and with_room:
                actor, given = with_room.popleft(), waiting.popleft()
                self._calls[actor.predict.remote(self._task, given)] = actor, given
                waiting = waiting or deque(islice(parts, 1))
            actor, part = self._calls.pop(call := self._next_done())
            try:
                result = ray.get(call)
            except RayError as error:
                if part is None or isinstance(error, RayTaskError):
                    cause = first_line(getattr(error, "cause", None) or error)
                    raise RunError(f"The workers failed ({cause}). {_RESUME}") from None
                waiting.appendleft(part)  # Its actor or its node has died.
                self._ask_for_answer(actor)
                continue
            if isinstance(result, Exception):
                raise result
            with_room.append(actor)
            if part:
                yield result

    def close(self) -> None:
        self._calls.clear()
        for actor in self._actors:
            ray.kill(actor)

    def _ask_for_answer(self, actor: Any) -> None:
        """The call returns once the actor has started, and fails if it has no restart left."""
        self._calls[actor.answer.options(max_task_retries=-1).remote()] = actor, None

    def _next_done(self) -> Any:
        polls = count(1)
        while not (done := ray.wait(list(self._calls), timeout=POLL_SECONDS)[0]):
            if not self._autoscale and not self._share.capacity(node_resources()):
                raise RunError(f"The cluster has lost every node that can run a worker. {_RESUME}")
            if next(polls) == QUIET_POLLS:
                log.warning("Still waiting for a worker. `ray status` shows what the cluster does.")
        return done[0]


class _Actor:
    def __init__(self, gpu_share: float) -> None:
        reduce_gc_overhead()
        self._gpu_share = gpu_share
        self._opened: tuple[Engine, Layout] | None = None

    def answer(self) -> None:
        """Shows that the actor is running."""

    def predict(self, task: list[Any], part: Part) -> FinishedPart | Exception:
        """An error is returned, because Ray would bury its message in a traceback."""
        try:
            if not self._opened:
                model, layout = ray.get(task[0])
                device = "gpu" if self._gpu_share else "cpu"
                self._opened = model.engine(device, self._gpu_share), layout
            return predict_part(*self._opened, part)
        except (InputError, RunError, OSError) as error:
            return error
        except Exception as error:
            return RunError(f"A worker failed: {describe(error)}")
