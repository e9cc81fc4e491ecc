"""Checks every node before any work. A problem there would otherwise show late and unclearly."""

import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import TYPE_CHECKING, Any, TypeVar

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from raytrain_ocr.data import shards
from raytrain_ocr.errors import InputError
from raytrain_ocr.files.location import Location
from raytrain_ocr.orchestration.cluster.connection import live_nodes
from raytrain_ocr.orchestration.cluster.resources import Allocation
from raytrain_ocr.orchestration.version import code_version

if TYPE_CHECKING:
    from raytrain_ocr.data.splits import PackedData

T = TypeVar("T")

ANSWER_SECONDS = 120
_SHARE = "Mount it at the same path on every node, or use s3:// with credentials on every node."


def check_nodes(
    run: Location, needed: list[Location], on_gpu: bool, only: set[str] | None = None
) -> None:
    """Raises InputError unless every node has our code, the storage, `needed` and a working GPU.

    Args:
        only: The ids of the nodes to check, if not all.
    """
    nodes = [node for node in live_nodes() if only is None or node["NodeID"] in only]
    with probe_in(run) as probe:
        _require(nodes, on_gpu, partial(storage_problem, probe, needed))


def manifests(packs: "PackedData") -> list[Location]:
    """Returns one file of each pack, by which a node can test that it sees the data."""
    return [pack.folder / shards.MANIFEST for pack in packs.train + packs.val]


def check_readers(pool: Allocation, images: list[Location]) -> None:
    """Raises InputError unless each node that can hold a worker has our code and these images."""
    nodes = [node for node in live_nodes() if pool.capacity([node["Resources"]])]
    _require(nodes, bool(pool.gpus), partial(_images_problem, images))


def _require(nodes: list[dict[str, Any]], on_gpu: bool, files: Callable[[], str | None]) -> None:
    answers = on_nodes(nodes, on_gpu, _problem, code_version(), files)
    problems = [
        f"Node {node['NodeManagerHostname']} ({node['NodeManagerAddress']}) {problem}"
        for node, problem in zip(nodes, answers, strict=True)
        if problem
    ]
    if problems:
        raise InputError("\n".join(problems))


@contextmanager
def probe_in(folder: Location) -> Iterator[Location]:
    """Yields a temporary folder with one file, by which a node can test the shared storage."""
    probe = folder / f".probe-{uuid.uuid4().hex}"
    (probe / "driver").write(b"")
    try:
        yield probe
    finally:
        probe.delete()


def on_nodes(
    nodes: list[dict[str, Any]], on_gpu: bool, check: Callable[..., T], *arguments: object
) -> list[T | str]:
    """Runs `check(uses_gpu, *arguments)` on each node. Returns its result, or an error message."""
    answers = [
        ray.remote(check)
        .options(
            num_cpus=0,
            scheduling_strategy=NodeAffinitySchedulingStrategy(node["NodeID"], soft=False),
        )
        .remote(on_gpu and bool(node["Resources"].get("GPU")), *arguments)
        for node in nodes
    ]
    ray.wait(answers, num_returns=len(answers), timeout=ANSWER_SECONDS)
    return [_answer(answer) for answer in answers]


def _answer(answer: "ray.ObjectRef[T]") -> T | str:
    try:
        return ray.get(answer, timeout=1)
    except ray.exceptions.GetTimeoutError:
        return f"did not answer in {ANSWER_SECONDS} s. Check that it can reach the storage."
    except ray.exceptions.RayError as error:
        cause = str(error).strip().splitlines()[-1]
        return f"cannot run raytrain_ocr ({cause}). Install it there, as `ray up` does."


def _problem(on_gpu: bool, code: dict[str, str], files: Callable[[], str | None]) -> str | None:
    return code_problem(code) or files() or (_gpu_problem() if on_gpu else None)


def _images_problem(images: list[Location]) -> str | None:
    try:
        unseen = (image for image in images if not image.exists())
        return next((f"does not see {image}. {_SHARE}" for image in unseen), None)
    except (OSError, InputError) as error:
        return f"cannot read the images ({error}). Check its permissions and credentials."


def code_problem(code: dict[str, str]) -> str | None:
    if code_version() != code:
        return f"runs {code_version()}, but the driver runs {code}. Run `ray up` again."
    return None


def storage_problem(probe: Location, needed: list[Location]) -> str | None:
    try:
        if not (probe / "driver").exists():
            return f"does not see what the driver wrote in {probe.parent}. {_SHARE}"
        for file in needed:
            if not file.exists():
                return f"does not see {file.parent}. {_SHARE}"
            file.read()
        (probe / uuid.uuid4().hex).write(b"")
    except (OSError, InputError) as error:
        return f"cannot use the storage ({error}). Check its permissions and credentials."
    return None


def _gpu_problem() -> str | None:
    from raytrain_ocr.training.diagnostics.machine_checks import gpu_checks  # It imports PyTorch.

    failed = (check for check in gpu_checks(quick=True) if check.status == "failed")
    return next((f"cannot use its GPU: {check.detail}. {check.fix}" for check in failed), None)
