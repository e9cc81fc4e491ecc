"""Joins the running Ray cluster, or starts one for the length of a command."""

import logging
import os
import re
import signal
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import ray
import yaml

from raytrain_ocr.errors import RunError
from raytrain_ocr.orchestration.version import PACKAGE

log = logging.getLogger(__name__)

JOIN_SECONDS = 600
# Ray keeps sockets in its temporary folder, and their paths may have 107 bytes at most.
_LONGEST_TEMPORARY_PATH = 35
_NATIVE_NOTE = re.compile(rb"\[[-\d :,]+ [IW] \d+ \d+\] ")  # Information or a warning.
_ENVIRONMENT = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_SCHEDULER_EVENTS": "0",
    "RAY_AIR_NEW_OUTPUT": "0",  # The new output cannot be silenced.
    "TUNE_DISABLE_AUTO_CALLBACK_LOGGERS": "1",
    "TUNE_DISABLE_SIGINT_HANDLER": "1",  # With it, an interrupted search looks finished.
    "TUNE_WARN_INSUFFICENT_RESOURCE_THRESHOLD_S": "1e9",  # We check what fits ourselves.
    "TUNE_GLOBAL_CHECKPOINT_S": "1e9",  # We never restore a Tuner.
    # These reach only a cluster that we start. It lives for one command, on the cores that train.
    "RAY_worker_niceness": "0",  # At Ray's 15, any other process takes the workers' time.
    "RAY_enable_metrics_collection": "0",
    "RAY_event_stats": "0",
    "RAY_task_events_report_interval_ms": "0",
    "REPORTER_UPDATE_INTERVAL_MS": "30000",
}


@contextmanager
def connected() -> Iterator[None]:
    for name, value in _ENVIRONMENT.items():
        os.environ.setdefault(name, value)
    if ray.is_initialized():
        yield
        return
    if len(tempfile.gettempdir()) > _LONGEST_TEMPORARY_PATH:
        os.environ["TMPDIR"] = "/tmp"  # Not RAY_TMPDIR, which the dashboard's sockets ignore.
    on_sigterm = signal.getsignal(signal.SIGTERM)
    try:
        # `ray submit` and `ray rsync-up` reach only the head; this takes its code to every node.
        code = {"py_modules": [str(PACKAGE)], "excludes": ["__pycache__"]}
        with _without_native_notes():
            ray.init(runtime_env=code, log_to_driver=False, logging_level=logging.ERROR)
    except ConnectionError as error:
        raise RunError(
            f"Cannot reach the Ray cluster: {error} If it has gone, `ray stop` forgets it."
        ) from None
    try:
        if signal.getsignal(signal.SIGTERM) != on_sigterm:  # Ray's own would exit at once.
            signal.signal(signal.SIGTERM, on_sigterm)
        _wait_for_listed_nodes()
        yield
    finally:
        ray.shutdown()


@contextmanager
def _without_native_notes() -> Iterator[None]:
    """Until it has a log folder, Ray's C++ writes to the terminal, whatever its log level."""
    with tempfile.TemporaryFile() as held, open(os.dup(2), "wb") as terminal:
        os.dup2(held.fileno(), 2)
        try:
            yield
        finally:
            os.dup2(terminal.fileno(), 2)
            held.seek(0)
            terminal.writelines(line for line in held if not _NATIVE_NOTE.match(line))


def live_nodes() -> list[dict[str, Any]]:
    return [node for node in ray.nodes() if node["Alive"]]


def node_resources() -> list[dict[str, float]]:
    return [node["Resources"] for node in live_nodes()]


def _wait_for_listed_nodes() -> None:
    """`ray up` returns before its workers have joined, and a run would size itself to the head."""
    launched = Path.home() / "ray_bootstrap_config.yaml"
    provider = yaml.safe_load(launched.read_text())["provider"] if launched.exists() else {}
    listed = 1 + len(provider.get("worker_ips") or ())
    if len(ray.nodes()) >= listed:  # A node that has joined and died is not waited for.
        return
    log.info(f"Waiting for the cluster's {listed} nodes to join.")
    deadline = time.monotonic() + JOIN_SECONDS
    while len(ray.nodes()) < listed and time.monotonic() < deadline:
        time.sleep(1)
    if len(ray.nodes()) < listed:
        log.warning(
            f"Going on with {len(live_nodes())} nodes; `ray monitor` shows the others' fault."
        )
