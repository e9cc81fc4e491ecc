"""Predicts parts on a Ray cluster, with a Ray Data pool of actors on every GPU or CPU.

The parts and their results pass through two queues on the driver's node, for two reasons:

- Ray Data cannot read from an iterator of the driver, and a list of all parts would grow with the
  job. So the dataset's source is one task that empties a queue.
- A large block stays on the node that made it. If that node died, the driver would wait for the
  block, and the actor that can make it again would wait for a free CPU, for ever.
"""

import gc
import logging
import math
import os
import pickle
import threading
import warnings
from collections.abc import Iterator
from concurrent.futures import Future, wait
from contextlib import suppress
from functools import cached_property
from itertools import count, islice
from typing import Any

import pyarrow as pa
import ray
import ray.data
from ray.util.queue import Empty, Queue

from raytrain_ocr.config import load_config
from raytrain_ocr.config.schema import ClusterConfig
from raytrain_ocr.errors import InputError, RunError, describe, first_line
from raytrain_ocr.files.location import Location
from raytrain_ocr.inference.bulk.part_predictor import Layout, PortableModel, predict_part
from raytrain_ocr.inference.bulk.parts import FEWEST, Backlog, FinishedPart
from raytrain_ocr.inference.reader import Reader
from raytrain_ocr.orchestration.cluster.connection import (
    connected,
    node_resources,
    without_native_log,
)
from raytrain_ocr.orchestration.cluster.preflight import check_readers
from raytrain_ocr.orchestration.cluster.resources import Allocation, allocate, uses_gpu
from raytrain_ocr.runtime.process import reduce_gc_overhead

log = logging.getLogger(__name__)

# An actor works on one part and has the next. A third waits for it, so that the parts of a lost
# actor never keep the others from getting new ones.
PARTS_PER_ACTOR = 3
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
        pool, parts, unfinished = _Pool(share, cluster), backlog.parts(workers), set[str]()
        try:
            pool.start(model, layout)
            while True:
                for part in islice(parts, PARTS_PER_ACTOR * workers - len(unfinished)):
                    unfinished.add(part.name)
                    pool.inbox.put(pickle.dumps(part))
                    if not backlog.left:
                        pool.inbox.put(None)  # Idle actors now end, and make room for lost ones.
                if not unfinished:
                    return
                finished = pool.next_result()
                if finished.name in unfinished:  # Ray may retry a part that has been delivered.
                    unfinished.remove(finished.name)
                    backlog.adapt(finished, workers)
                    yield finished
        finally:
            pool.stop()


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
    """The dataset runs in a thread, because Ray Data waits for ever for nodes that are gone."""

    def __init__(self, share: Allocation, cluster: ClusterConfig) -> None:
        self._share, self._cluster = share, cluster
        node = {"ray.io/node-id": ray.get_runtime_context().get_node_id()}
        self._here: dict[str, Any] = {"num_cpus": 0, "label_selector": node}
        self.inbox, self._outbox = (Queue(actor_options=self._here) for _ in range(2))
        self._ended = Future[str]()  # With the reason.
        self._thread: threading.Thread | None = None

    def start(self, model: PortableModel, layout: Layout) -> None:
        with without_native_log():
            self.inbox.put("start")
            dataset = self._dataset(ray.put((model, layout)))
            self._thread = threading.Thread(target=self._execute, args=[dataset], daemon=True)
            self._thread.start()
            while not self.inbox.empty() and not self._has_ended(within=0.1):
                pass

    def next_result(self) -> FinishedPart:
        for polls in count(1):
            has_ended = self._has_ended()
            with suppress(Empty):
                result: FinishedPart | Exception = self._outbox.get(timeout=POLL_SECONDS)
                break
            if has_ended:
                raise RunError(f"The workers failed ({self._ended.result()}). {_RESUME}")
            if not self._cluster.autoscale and not self._share.capacity(node_resources()):
                raise RunError(f"The cluster has lost every node that can run a worker. {_RESUME}")
            if polls == QUIET_POLLS:
                log.warning("Still waiting for a worker. `ray status` shows what the cluster does.")
        if isinstance(result, Exception):
            raise result
        return result

    def stop(self) -> None:
        """If the dataset still runs, it fails for want of its queues."""
        os.environ["RAY_IGNORE_UNHANDLED_ERRORS"] = "1"  # Ray would print those failures.
        self.inbox.shutdown(force=True)
        self._outbox.shutdown(force=True)
        if self._thread:
            self._thread.join(10)  # Ray must not be disconnected under the dataset.
        # A failed dataset leaves actors in a reference cycle, where they would keep their CPUs.
        gc.collect()

    def _dataset(self, task: Any) -> ray.data.Dataset:
        inbox, share = self.inbox, self._share

        def source(_: object) -> Iterator[pa.Table]:
            inbox.get()  # This tells the driver that the dataset has started.
            for part in iter(inbox.get, None):
                yield pa.table({"part": pa.array([part], pa.large_binary())})

        logging.getLogger("ray.data").setLevel(logging.CRITICAL)  # We report failures ourselves.
        warnings.filterwarnings("ignore", "`ray_remote_args`")  # Retries have no other setting.
        start = ray.data.from_items([0])
        context = start.context
        context.target_max_block_size = 1  # Otherwise Ray holds parts back to make larger blocks.
        context.enable_progress_bars = context.print_on_execution_start = False
        context.execution_no_progress_timeout_s = -1
        # A second attempt of the source would lack the parts that the first took from the queue.
        parts = start.map_batches(source, batch_size=None, max_retries=0, **self._here)
        actors = ray.data.ActorPoolStrategy(size=share.concurrency, max_tasks_in_flight_per_actor=2)
        return parts.map_batches(
            _Actor,
            fn_constructor_args=([task], share.gpus, self._outbox),
            batch_size=None,
            batch_format="pyarrow",
            compute=actors,
            num_cpus=share.cpus,
            num_gpus=share.gpus,
            # This ends a job in which a part kills every worker. A limit on the part's own retries
            # would be used up before Ray has noticed that a node is dead.
            max_restarts=self._cluster.max_failures,
        )

    def _execute(self, dataset: ray.data.Dataset) -> None:
        try:
            for _ in dataset.iter_batches(batch_size=None, batch_format="pyarrow"):
                pass
        except Exception as error:  # Ray has no class for all the ways in which a dataset fails.
            self._ended.set_result(first_line(getattr(error, "cause", None) or error))
        else:
            self._ended.set_result("they ended before the last part")

    def _has_ended(self, within: float = 0) -> bool:
        return bool(wait([self._ended], within).done)


class _Actor:
    def __init__(self, task: list[Any], gpu_share: float, outbox: Queue) -> None:
        reduce_gc_overhead()
        self._model, self._layout = ray.get(task[0])
        self._gpu_share, self._outbox = gpu_share, outbox

    @cached_property
    def _reader(self) -> Reader:
        return self._model.reader("gpu" if self._gpu_share else "cpu", self._gpu_share)

    def __call__(self, block: pa.Table) -> pa.Table:
        """An error is sent as a result, because Ray Data would bury its message."""
        for part in map(pickle.loads, block["part"].to_pylist()):
            result: FinishedPart | Exception
            try:
                result = predict_part(self._reader, self._layout, part)
            except (InputError, RunError, OSError) as error:
                result = error
            except Exception as error:
                result = RunError(f"A worker failed: {describe(error)}")
            self._outbox.put(result)
        return pa.table({"parts": [len(block)]})
