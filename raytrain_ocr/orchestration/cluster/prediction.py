"""Predicts parts on a Ray cluster, with a Ray Data pool of one actor for each GPU or CPU.

Ray Data cannot read from an iterator of the driver, and a list of all parts would grow with the
job. So the dataset's source is one task that empties a queue, which the driver keeps a few parts
ahead of the actors.
"""

import logging
import math
import pickle
import queue
import threading
import warnings
from collections.abc import Iterator
from functools import cached_property
from itertools import islice
from typing import Any

import pyarrow as pa
import ray
import ray.data
from ray.util.queue import Queue

from raytrain_ocr.config import load_config
from raytrain_ocr.config.schema import ClusterConfig
from raytrain_ocr.errors import InputError, RunError, describe
from raytrain_ocr.inference.part_predictor import Layout, PortableModel, predict_part
from raytrain_ocr.inference.parts import FEWEST, Backlog, FinishedPart
from raytrain_ocr.inference.reader import Reader
from raytrain_ocr.location import Location
from raytrain_ocr.orchestration.cluster.connection import (
    connected,
    node_resources,
    without_native_log,
)
from raytrain_ocr.orchestration.cluster.preflight import check_readers
from raytrain_ocr.orchestration.cluster.resources import Allocation, allocate, uses_gpu
from raytrain_ocr.process import reduce_gc_overhead

log = logging.getLogger(__name__)

# An actor works on one part and has the next. A third waits for it, so that the parts of a lost
# actor never keep the others from getting new ones.
PARTS_PER_ACTOR = 3
POLL_SECONDS = 2
QUIET_POLLS = 60  # After so many without a finished part, the user is told what may be wrong.


def predict_on_cluster(
    address: str, model: PortableModel, layout: Layout, backlog: Backlog, probes: list[Location]
) -> Iterator[FinishedPart]:
    """Yields each part of the backlog once, in any order. `probes` are files that nodes need."""
    with connected(address, for_ray_train=False):
        cluster = _cluster_settings(model)
        pool = _allocate(cluster, backlog.left)
        check_readers(pool, probes)
        unit = "GPU" if pool.gpus else f"CPU{'s' * (pool.cpus > 1)}"
        log.info(f"Starting {pool.concurrency} worker(s) of {pool.gpus or pool.cpus:g} {unit}.")
        node = {"ray.io/node-id": ray.get_runtime_context().get_node_id()}
        on_driver = {"num_cpus": 0, "label_selector": node}
        inbox, outbox = Queue(actor_options=on_driver), queue.SimpleQueue[object]()
        dataset = _dataset(inbox, on_driver, ray.put((model, layout)), pool, cluster)
        execution = threading.Thread(target=_execute, args=(dataset, outbox), daemon=True)
        try:
            with without_native_log():
                inbox.put("start")
                execution.start()
                while execution.is_alive() and not inbox.empty():
                    execution.join(0.1)
            parts, unfinished = backlog.parts(pool.concurrency), 0
            while True:
                for part in islice(parts, PARTS_PER_ACTOR * pool.concurrency - unfinished):
                    inbox.put(pickle.dumps(part))
                    unfinished += 1
                    if not backlog.left:
                        inbox.put(None)  # Idle actors now end, and make room for lost ones.
                if not unfinished:
                    break
                finished = _next_result(outbox, pool, cluster)
                unfinished -= 1
                backlog.adapt(finished, pool.concurrency)
                yield finished
        finally:
            inbox.shutdown(force=True)  # If the source still runs, it fails and stops the dataset.
            execution.join(POLL_SECONDS)


def _cluster_settings(model: PortableModel) -> ClusterConfig:
    """A cluster describes itself in RAYTRAIN_OCR_DEFAULTS. The model's own device comes first."""
    cluster = load_config().cluster
    device = cluster.device if model.device == "auto" else model.device
    return cluster.model_copy(update={"device": device, "workers": 1})


def _allocate(cluster: ClusterConfig, images: int) -> Allocation:
    """The actors are independent, so they are placed like the trials of a search."""
    nodes = node_resources()
    try:
        return allocate(cluster, nodes, trials=math.ceil(images / FEWEST))
    except InputError:
        kind = "GPU" if uses_gpu(cluster, nodes) else "CPU"
        raise InputError(
            f"The cluster's {len(nodes)} node(s) have no {kind} for a worker."
        ) from None


def _dataset(
    inbox: Queue, on_driver: dict[str, Any], task: Any, pool: Allocation, cluster: ClusterConfig
) -> ray.data.Dataset:
    def source(_: object) -> Iterator[pa.Table]:
        inbox.get()  # This tells the driver that the dataset has started.
        yield from map(_block, iter(inbox.get, None))

    logging.getLogger("ray.data").setLevel(logging.CRITICAL)  # We report failures ourselves.
    warnings.filterwarnings("ignore", "`ray_remote_args`")  # The retries have no other setting.
    start = ray.data.from_items([0])
    context = start.context
    context.target_max_block_size = 1  # Otherwise Ray holds parts back to make larger blocks.
    context.enable_progress_bars = context.print_on_execution_start = False
    context.execution_no_progress_timeout_s = -1
    # A second attempt of the source would lack the parts that the first has taken from the queue.
    parts = start.map_batches(source, batch_size=None, max_retries=0, **on_driver)
    return parts.map_batches(
        _Actor,
        fn_constructor_args=([task], "gpu" if pool.gpus else "cpu"),
        batch_size=None,
        batch_format="pyarrow",
        compute=ray.data.ActorPoolStrategy(size=pool.concurrency, max_tasks_in_flight_per_actor=2),
        num_cpus=pool.cpus,
        num_gpus=pool.gpus,
        max_task_retries=cluster.max_failures,  # A part that kills every worker must end the job.
    )


def _block(content: bytes) -> pa.Table:
    return pa.table({"pickled": pa.array([content], pa.large_binary())})


def _unpickled(block: pa.Table) -> Iterator[Any]:
    return map(pickle.loads, block["pickled"].to_pylist())


class _Actor:
    def __init__(self, task: list[Any], device: str) -> None:
        reduce_gc_overhead()
        (self._model, self._layout), self._device = ray.get(task[0]), device

    @cached_property
    def _reader(self) -> Reader:
        return self._model.reader(self._device)

    def __call__(self, block: pa.Table) -> Iterator[pa.Table]:
        """An error is returned as a value, because Ray Data would bury its message."""
        for part in _unpickled(block):
            result: FinishedPart | Exception
            try:
                result = predict_part(self._reader, self._layout, part)
            except (InputError, RunError, OSError) as error:
                result = error
            except Exception as error:
                result = RunError(f"A worker failed: {describe(error)}")
            yield _block(pickle.dumps(result))


def _execute(dataset: ray.data.Dataset, outbox: "queue.SimpleQueue[object]") -> None:
    """It runs in a thread, because Ray Data would wait for ever for nodes that are gone."""
    try:
        for block in dataset.iter_batches(
            batch_size=None, batch_format="pyarrow", prefetch_batches=0
        ):
            for result in _unpickled(block):
                outbox.put(result)
        outbox.put(RunError("Ray Data ended before the last part. Repeat the command to resume."))
    except Exception as error:  # Ray has no class for all the ways in which a dataset fails.
        cause = first_line(getattr(error, "cause", None) or error)
        outbox.put(RunError(f"The workers failed ({cause}). Repeat the command to resume."))


def _next_result(
    outbox: "queue.SimpleQueue[Any]", pool: Allocation, cluster: ClusterConfig
) -> FinishedPart:
    polls = 0
    while True:
        try:
            result = outbox.get(timeout=POLL_SECONDS)
        except queue.Empty:
            polls += 1
            if not cluster.autoscale and not pool.capacity(node_resources()):
                raise RunError(
                    "The cluster has lost every node that can run a worker. What is finished has "
                    "been saved. Start the nodes again, and repeat the command."
                ) from None
            if polls == QUIET_POLLS:
                log.warning(
                    "Still waiting for a worker. `ray status` shows if the cluster is busy."
                )
            continue
        if isinstance(result, Exception):
            raise result
        assert isinstance(result, FinishedPart)
        return result
