"""Joins the running Ray cluster, or starts one for the length of a command."""

import gc
import logging
import os
import re
import shlex
import sys
import tempfile
import threading
import time
from collections.abc import Iterator
from concurrent.futures import Future, wait
from contextlib import AbstractContextManager, contextmanager, suppress
from pathlib import Path
from typing import Any, Self
from unittest import mock

import ray
import yaml
from ray._private import accelerators, utils, worker  # Ray has no public form of what we ask these.

from raytrain_ocr.config.schema import ClusterConfig
from raytrain_ocr.errors import InputError, RunError, first_line
from raytrain_ocr.orchestration.cluster.launcher import start_launcher
from raytrain_ocr.orchestration.cluster.resources import lay_out
from raytrain_ocr.orchestration.version import PACKAGE
from raytrain_ocr.uris import redact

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
    "RAY_raylet_report_resources_period_milliseconds": "1000",
    "REPORTER_UPDATE_INTERVAL_MS": "30000",
}


class Connection:
    """Ray starts and stops on a thread, so that the command can do other work meanwhile.

    The thread lasts as long as the connection: Linux ends Ray's processes with their parent thread.
    """

    def __init__(self, for_ray_train: bool = True) -> None:
        self._for_ray_train, self._borrowed = for_ray_train, ray.is_initialized()
        # Whether there is no cluster to join, so that this command starts its own.
        address = os.environ.get("RAY_ADDRESS") or utils.read_ray_address() or "local"
        self.is_private = address == "local" and not self._borrowed
        self._ready: Future[None] = Future()
        self.launcher: Any = None  # Started for a run as soon as a private Ray is up.
        self._released = threading.Event()
        self._thread: threading.Thread | None = None
        for name, value in _ENVIRONMENT.items():
            os.environ.setdefault(name, value)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.release()
        if self._thread:
            self._thread.join()

    def start(self, run_on: ClusterConfig | None = None) -> None:
        """Given `run_on`, also starts the launcher for a run with those settings."""
        if not (self._borrowed or self._thread):
            if len(tempfile.gettempdir()) > _LONGEST_TEMPORARY_PATH:
                os.environ["TMPDIR"] = "/tmp"  # Not RAY_TMPDIR, which the dashboard ignores.
            self._thread = threading.Thread(target=self._hold, args=[run_on], daemon=True)
            self._thread.start()

    def wait(self) -> None:
        """Returns once Ray can be used."""
        if self._borrowed:
            return
        self.start()
        try:
            self._ready.result()
        except ConnectionError as error:
            raise RunError(
                f"Cannot reach the Ray cluster: {error} If it has gone, `ray stop` forgets it."
            ) from None
        except Exception as error:  # Ray has no class for a start that fails or times out.
            raise RunError(
                f"Ray did not start: {first_line(error)} The same command tries again."
            ) from None
        _wait_for_listed_nodes()

    def release(self) -> None:
        """Disconnects. A private Ray's processes go on ending on the thread."""
        if not self._thread:
            return
        wait([self._ready])
        # Ray ends this process if an ObjectRef is freed, on any thread, while it disconnects.
        collects = gc.isenabled()
        gc.disable()
        try:
            self._released.set()
            while hasattr(worker.global_worker, "core_worker") and self._thread.is_alive():
                time.sleep(0.01)
        finally:
            if collects:
                gc.enable()

    def _hold(self, run_on: ClusterConfig | None) -> None:
        # `ray submit` and `ray rsync-up` reach only the head; this takes its code to every node.
        options: dict[str, Any] = {
            "runtime_env": {"py_modules": [str(PACKAGE)], "excludes": ["__pycache__"]}
        }
        if self.is_private:
            # The dashboard is half of Ray's start. Ray Train needs it to free a stopped run's GPUs.
            options = {"include_dashboard": None if self._for_ray_train else False}
        try:
            with _without_native_notes(), _command_line_redacted():
                ray.init(log_to_driver=False, logging_level=logging.ERROR, **options)
            with suppress(InputError):  # The driver will find that it cannot fit, and say so.
                self.launcher = run_on and start_launcher(lay_out(run_on, node_resources()))
        except BaseException as error:
            self._ready.set_exception(error)
        else:
            self._ready.set_result(None)
            self._released.wait()
        ray.shutdown()


@contextmanager
def connected() -> Iterator[None]:
    with Connection() as connection:
        connection.wait()
        yield


def this_machine() -> dict[str, float]:
    """The resources that Ray would find here, within a container's limits."""
    manager = accelerators.get_accelerator_manager_for_resource("GPU")
    gpus = manager.get_current_node_num_accelerators() if manager else 0
    visible = manager.get_current_process_visible_accelerator_ids() if manager else None
    return {
        "CPU": utils.get_num_cpus(),
        "GPU": gpus if visible is None else min(gpus, len(visible)),
    }


def _command_line_redacted() -> AbstractContextManager[object]:
    """Ray keeps a driver's command line in its job table and logs, and has no option against it."""
    command = shlex.join(redact(argument) for argument in sys.orig_argv)
    return mock.patch.object(utils, "get_entrypoint_name", lambda: command)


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
