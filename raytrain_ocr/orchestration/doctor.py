"""Checks whether this machine or cluster can train, and which fast paths work on it."""

import logging
import time
from collections.abc import Callable, Generator
from contextlib import closing
from dataclasses import dataclass, field
from typing import Any, TypedDict

import ray
import torch

from raytrain_ocr.config import Config, load_config, with_values
from raytrain_ocr.config.loading import ConfigLike
from raytrain_ocr.data.splits import PackedData
from raytrain_ocr.errors import InputError, RunError
from raytrain_ocr.files.location import Location
from raytrain_ocr.orchestration.cluster import preflight
from raytrain_ocr.orchestration.cluster.connection import connected, live_nodes, node_resources
from raytrain_ocr.orchestration.cluster.job import Job
from raytrain_ocr.orchestration.cluster.resources import Allocation, allocate, uses_gpu
from raytrain_ocr.orchestration.cluster.workers import fit_on_workers
from raytrain_ocr.orchestration.version import code_version
from raytrain_ocr.text.vocab import Vocabulary
from raytrain_ocr.training.base_model import with_base
from raytrain_ocr.training.diagnostics.fast_path_checks import fast_path_checks
from raytrain_ocr.training.diagnostics.machine_checks import Check, compiler_check, gpu_checks
from raytrain_ocr.training.distributed import DistributedContext
from raytrain_ocr.training.report import Report

log = logging.getLogger(__name__)

ALL_REDUCE_SECONDS = 180
ALL_REDUCE_VALUES = 2**22
_NETWORK = (
    "Let the nodes reach each other on every port, and resolve their own names. With several "
    "networks, name one in NCCL_SOCKET_IFNAME or GLOO_SOCKET_IFNAME."
)


class CheckedNode(TypedDict):
    name: str
    address: str
    checks: list[dict[str, str]]  # Each has a `name`, a `status`, a `detail` and a `fix`.


class Diagnosis(TypedDict):
    """What `doctor` returns."""

    ok: bool  # Whether training can work.
    nodes: list[CheckedNode]


def doctor(config: ConfigLike | None = None) -> Diagnosis:
    """Checks that every node can train, and compares each fast path with plain PyTorch.

    Args:
        config: As for `train`. Its data is not read.

    Returns:
        Whether training can work, and each node's checks. A failed check has its fix.
    """
    config = with_base(load_config(config))
    storage = Location.of(config.storage)
    # A fault of the network is reported before Ray starts.
    config.model.build(config.model.vocabulary("0")).check_trainable()
    with connected():
        nodes = live_nodes()
        log.info(f"Checking {len(nodes)} node(s).")
        checks = _check_nodes(config, storage, nodes)
        if not _any_failed(checks):
            log.info("Starting workers, to try an all-reduce and each fast path.")
            for node_id, found in _check_workers(config, storage).items():
                checks[node_id] += found
    return {
        "ok": not _any_failed(checks),
        "nodes": [
            {
                "name": node["NodeManagerHostname"],
                "address": node["NodeManagerAddress"],
                "checks": [check._asdict() for check in checks[node["NodeID"]]],
            }
            for node in nodes
        ],
    }


def _any_failed(checks: dict[str, list[Check]]) -> bool:
    return any(check.status == "failed" for found in checks.values() for check in found)


def _check_nodes(
    config: Config, storage: Location, nodes: list[dict[str, Any]]
) -> dict[str, list[Check]]:
    on_gpu = uses_gpu(config.cluster, node_resources())
    compiles, code = config.train.compile is True, code_version()
    try:
        with preflight.probe_in(storage) as probe:
            answers = preflight.on_nodes(nodes, on_gpu, _node_checks, probe, code, compiles)
    except (OSError, InputError) as error:
        fix = "Check `storage`, its permissions and its credentials."
        unusable = Check("storage", "failed", f"cannot write in {storage} ({error})", fix)
        answers = preflight.on_nodes(nodes, on_gpu, _node_checks, unusable, code, compiles)
    return {
        node["NodeID"]: [_failure("code", answer)] if isinstance(answer, str) else answer
        for node, answer in zip(nodes, answers, strict=True)
    }


def _node_checks(
    on_gpu: bool, probe: Location | Check, code: dict[str, str], compiles: bool
) -> list[Check]:
    """Runs on one node. `probe` is a failed Check if not even the driver can use the storage."""
    checks = [Check("code", "ok", "the same as where this command runs")]
    if problem := preflight.code_problem(code):
        checks = [_failure("code", problem)]
    if on_gpu:
        checks += gpu_checks(quick=False)
    else:
        checks += [Check("build", "ok", f"PyTorch {torch.__version__}"), _no_gpu()]
    checks.append(compiler_check(needed=on_gpu or compiles))
    if isinstance(probe, Check):
        return [*checks, probe]
    problem = preflight.storage_problem(probe, [])
    shared = Check("storage", "ok", f"reads and writes {probe.parent}")
    return [*checks, _failure("storage", problem) if problem else shared]


def _no_gpu() -> Check:
    fix = "If it has one, check that nvidia-smi shows it, and that cluster.device is not cpu."
    return Check("CUDA", "unused", "no GPU of this node is used", fix)


def _failure(name: str, problem: str) -> Check:
    """Splits a message of `preflight`, whose last sentence is the fix."""
    detail, _, fix = problem.rpartition(". ")
    return Check(name, "failed", detail, fix)


@dataclass(frozen=True)
class Findings(Report):
    checks: dict[str, list[Check]] = field(default_factory=dict)  # By node.


@dataclass(frozen=True)
class DoctorJob(Job):
    def fit_here(
        self, device: torch.device, should_stop: Callable[[], bool] = lambda: False
    ) -> Generator[Report]:
        dist, node = self.enter_worker(device), ray.get_runtime_context().get_node_id()
        yield Findings(0, 0, checks=dict(dist.all_gather((node, [_all_reduce(dist)]))))
        found = dist.all_gather((node, list(fast_path_checks(self.config, device))))
        # Of a node's workers, the one with the most problems is shown.
        found.sort(key=lambda entry: sum(check.status in ("failed", "slow") for check in entry[1]))
        yield Findings(0, 0, status="finished", checks=dict(found))


def _all_reduce(dist: DistributedContext) -> Check:
    if dist.world_size == 1:
        return Check("all-reduce", "unused", "there is one worker")
    values = torch.full((ALL_REDUCE_VALUES,), dist.rank + 1.0, device=dist.device)
    dist.all_reduce(values.clone()).sum().item()  # The first call sets up the connections.
    began = time.perf_counter()
    right = bool((dist.all_reduce(values) == sum(range(dist.world_size + 1))).all())
    rate = values.nbytes / (time.perf_counter() - began) / 1e9
    if not right:
        return Check("all-reduce", "failed", "the sum is wrong", "Set NCCL_P2P_DISABLE=1.")
    backend = torch.distributed.get_backend()
    return Check("all-reduce", "ok", f"{dist.world_size} workers, by {backend}, at {rate:.2g} GB/s")


def _check_workers(config: Config, storage: Location) -> dict[str, list[Check]]:
    here = ray.get_runtime_context().get_node_id()
    try:
        allocation = _allocate(config)
    except InputError as error:
        return {here: [_failure("workers", str(error))]}
    free = ray.available_resources()
    if any(free.get(kind, 0) < allocation.workers * n for kind, n in allocation.per_worker.items()):
        fix = "Run this again when they are free."
        return {here: [Check("workers", "unused", "not tried: no room for them now", fix)]}

    config, scratch = with_values(config, {"cluster.max_failures": 0}), storage / ".doctor"
    job = DoctorJob(config, PackedData([], [], Vocabulary(())), scratch, allocation)
    checks: dict[str, list[Check]] = {}
    deadline, cause = time.monotonic() + ALL_REDUCE_SECONDS, f"no sum in {ALL_REDUCE_SECONDS} s"

    def overdue() -> bool:
        return not checks and time.monotonic() > deadline

    try:
        with closing(fit_on_workers(job, overdue)) as reports:
            for report in reports:
                assert isinstance(report, Findings)
                for node, found in report.checks.items():
                    checks.setdefault(node, []).extend(found)
    except (InputError, RunError) as error:
        cause = str(error)
        if checks or isinstance(error, InputError):
            checks.setdefault(here, []).append(Check("workers", "failed", cause, "Fix that cause."))
    finally:
        scratch.delete()
    return checks or {here: [Check("all-reduce", "failed", cause, _NETWORK)]}


def _allocate(config: Config) -> Allocation:
    """Allocates as for a run. Without GPUs, each node gets a worker, to test the network."""
    cluster, nodes = config.cluster, node_resources()
    if cluster.workers == "auto" and not uses_gpu(cluster, nodes):
        with_cpus = sum(bool(node.get("CPU")) for node in nodes)
        cluster = cluster.model_copy(update={"workers": max(with_cpus, 1)})
    return allocate(cluster, nodes)
