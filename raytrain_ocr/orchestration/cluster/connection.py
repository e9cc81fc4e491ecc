"""Connects to the running Ray cluster, or starts a private one that ends with the command."""

import gc
import logging
import os
import re
import shlex
import socket
import sys
import tempfile
import threading
import time
from collections.abc import Iterator
from concurrent.futures import Future, wait
from contextlib import AbstractContextManager, contextmanager, suppress
from pathlib import Path
from typing import Any, Self

import ray
import yaml

from raytrain_ocr.config import Config
from raytrain_ocr.errors import InputError, RunError, first_line
from raytrain_ocr.files.uris import redact
from raytrain_ocr.orchestration.cluster import ray_internals
from raytrain_ocr.orchestration.cluster.launcher import start_launcher
from raytrain_ocr.orchestration.cluster.resources import allocate_run
from raytrain_ocr.orchestration.version import PACKAGE

log = logging.getLogger(__name__)

JOIN_SECONDS = 600
# Ray keeps sockets in its temporary folder, and their paths may have 107 bytes at most.
_LONGEST_TEMPORARY_PATH = 35
_NATIVE_LOG_LINE = re.compile(rb"\[[-\d :,]+ [IW] \d+ \d+\] ")  # Of level info or warning.
_ENVIRONMENT = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_SCHEDULER_EVENTS": "0",
    "RAY_AIR_NEW_OUTPUT": "0",  # The new output cannot be silenced.
    "TUNE_DISABLE_AUTO_CALLBACK_LOGGERS": "1",
    "TUNE_DISABLE_SIGINT_HANDLER": "1",  # With it, an interrupted search looks finished.
    "TUNE_WARN_INSUFFICENT_RESOURCE_THRESHOLD_S": "1e9",  # We check what fits ourselves.
    "TUNE_GLOBAL_CHECKPOINT_S": "1e9",  # We never restore a Tuner.
    # The rest affect only a private Ray. It shares its cores with the training, so it does little.
    "RAY_worker_niceness": "0",  # At Ray's default of 15, other processes slow the workers.
    "RAY_enable_metrics_collection": "0",
    "RAY_event_stats": "0",
    "RAY_task_events_report_interval_ms": "0",
    "RAY_raylet_report_resources_period_milliseconds": "1000",
    "REPORTER_UPDATE_INTERVAL_MS": "30000",
}


class Connection:
    """Ray starts and stops on a thread, so that the command can do other work meanwhile.

    The thread lives as long as the connection, because Linux ends Ray's processes when the thread
    that started them ends.
    """

    def __init__(self, for_ray_train: bool = True, address: str | None = None) -> None:
        self._address = address
        self._for_ray_train = for_ray_train
        self._borrowed = ray.is_initialized()  # The caller has connected, and will disconnect.
        address = address or (
            os.environ.get("RAY_ADDRESS") or ray_internals.started_cluster_address() or "local"
        )
        # A private Ray is one that this command starts, because there is none to join.
        self.is_private = address == "local" and not self._borrowed
        self._ready: Future[None] = Future()
        self.launcher: Any = None  # Started for a run as soon as a private Ray is up.
        self._released = threading.Event()
        self._thread: threading.Thread | None = None
        for name, value in _ENVIRONMENT.items():
            os.environ.setdefault(name, value)
        logging.getLogger("ray.tune.execution.tune_controller").addFilter(_is_not_a_dead_actor)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.release()
        if self._thread:
            self._thread.join()

    def start(self, run: Config | None = None) -> None:
        """Starts connecting. With `run`, also starts the launcher of that run."""
        if not (self._borrowed or self._thread):
            if len(tempfile.gettempdir()) > _LONGEST_TEMPORARY_PATH:
                os.environ["TMPDIR"] = "/tmp"  # Not RAY_TMPDIR, which the dashboard ignores.
            self._thread = threading.Thread(target=self._hold, args=[run], daemon=True)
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
            if str(error).startswith("Version mismatch"):  # Its further lines give the versions.
                raise RunError(
                    f"{' '.join(str(error).split())}. Use the cluster's versions of both."
                ) from None
            raise RunError(
                f"Ray did not start: {first_line(error)} The same command tries again."
            ) from None
        _wait_for_listed_nodes()

    def release(self) -> None:
        """Disconnects, and does not wait for the processes of a private Ray to end."""
        if not self._thread:
            return
        wait([self._ready])
        # Ray ends this process if an ObjectRef is freed, on any thread, while it disconnects.
        collects = gc.isenabled()
        gc.disable()
        try:
            self._released.set()
            while ray_internals.has_core_worker() and self._thread.is_alive():
                time.sleep(0.01)
        finally:
            if collects:
                gc.enable()

    def _hold(self, run: Config | None) -> None:
        # `ray submit` and `ray rsync-up` copy code only to the head, so send it to every node.
        options: dict[str, Any] = {
            "runtime_env": {"py_modules": [str(PACKAGE)], "excludes": ["__pycache__"]}
        }
        if self.is_private:
            # The dashboard takes half of Ray's start-up time. Only Ray Train needs it, to free the
            # GPUs of a stopped run.
            options = {"include_dashboard": None if self._for_ray_train else False}
            options["num_cpus"] = int(ray_internals.local_resources()["CPU"])
        try:
            with _without_native_log(), _command_line_redacted():
                ray.init(
                    address=self._address,
                    log_to_driver=False,
                    logging_level=logging.ERROR,
                    **options,
                )
            with suppress(InputError):  # The driver reports later that the run does not fit.
                self.launcher = run and start_launcher(allocate_run(run, node_resources()))
        except BaseException as error:
            self._ready.set_exception(error)
        else:
            self._ready.set_result(None)
            self._released.wait()
        ray.shutdown()


@contextmanager
def connected(address: str | None = None, for_ray_train: bool = True) -> Iterator[None]:
    """`address` is auto, local or HOST:PORT. By default, it is found as for a run."""
    if address not in (None, "auto", "local"):
        _check_listens(str(address))
    with Connection(for_ray_train, address) as connection:
        connection.wait()
        yield


def _check_listens(address: str) -> None:
    """Ray would try a wrong address for many minutes, in silence."""
    if not (found := re.fullmatch(r"\[?([\w.:-]+)\]?:(\d{1,5})", address)):
        raise InputError(
            "The cluster's address must be auto, local, or the HOST:PORT that `ray start` prints."
        )
    try:
        socket.create_connection((found[1], int(found[2])), timeout=10).close()
    except (OSError, OverflowError, UnicodeError) as error:
        raise RunError(f"Cannot reach a Ray cluster at {address}: {error}.") from None


def _is_not_a_dead_actor(record: logging.LogRecord) -> bool:
    """Tune logs a traceback of its own code for a lost trial. We give the cause in one line."""
    return not (record.exc_info and isinstance(record.exc_info[1], ray.exceptions.RayActorError))


def _command_line_redacted() -> AbstractContextManager[object]:
    """Hides passwords, because Ray stores the driver's command line in its job table and logs."""
    command = shlex.join(redact(argument) for argument in sys.orig_argv)
    return ray_internals.entrypoint_replaced(command)


@contextmanager
def _without_native_log() -> Iterator[None]:
    """Hides the lines that Ray's C++ code prints before it has a log folder, at any log level."""
    with tempfile.TemporaryFile() as held, open(os.dup(2), "wb") as terminal:
        os.dup2(held.fileno(), 2)
        try:
            yield
        finally:
            os.dup2(terminal.fileno(), 2)
            held.seek(0)
            terminal.writelines(line for line in held if not _NATIVE_LOG_LINE.match(line))


def live_nodes() -> list[dict[str, Any]]:
    return [node for node in ray.nodes() if node["Alive"]]


def node_resources() -> list[dict[str, float]]:
    return [node["Resources"] for node in live_nodes()]


def _wait_for_listed_nodes() -> None:
    """Waits for the workers of `ray up`. Otherwise a run would use only the head node."""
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
            f"Continuing with {len(live_nodes())} nodes. `ray monitor` shows why the others failed."
        )
