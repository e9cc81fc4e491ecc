"""One quick check from every node, since a missing share would otherwise fail at the first save."""

import uuid

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from raytrain_ocr.errors import InputError
from raytrain_ocr.location import Location
from raytrain_ocr.orchestration.connection import live_nodes
from raytrain_ocr.orchestration.version import code_version

ANSWER_SECONDS = 120
_SHARE = "Mount it at the same path on every node, or use s3:// with credentials on every node."


def check_nodes(run: Location, needed: list[Location]) -> None:
    probe = run / f".probe-{uuid.uuid4().hex}"
    (probe / "driver").write(b"")
    check, code, nodes = ray.remote(num_cpus=0)(_fault), code_version(), live_nodes()
    try:
        answers = [
            check.options(
                scheduling_strategy=NodeAffinitySchedulingStrategy(node["NodeID"], soft=False)
            ).remote(probe, needed, code)
            for node in nodes
        ]
        ray.wait(answers, num_returns=len(answers), timeout=ANSWER_SECONDS)
        faults = [
            f"Node {node['NodeManagerHostname']} ({node['NodeManagerAddress']}) {fault}"
            for node, answer in zip(nodes, answers, strict=True)
            if (fault := _answer(answer))
        ]
    finally:
        probe.delete()
    if faults:
        raise InputError("\n".join(faults))


def _answer(answer: "ray.ObjectRef[str | None]") -> str | None:
    try:
        return ray.get(answer, timeout=1)
    except ray.exceptions.GetTimeoutError:
        return f"did not answer in {ANSWER_SECONDS} s. Check that it can reach the storage."
    except ray.exceptions.RayError as error:
        cause = str(error).strip().splitlines()[-1]
        return f"cannot run raytrain_ocr ({cause}). Install it there, as `ray up` does."


def _fault(probe: Location, needed: list[Location], code: dict[str, str]) -> str | None:
    if code_version() != code:
        return f"runs {code_version()}, but the driver runs {code}. Run `ray up` again."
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
