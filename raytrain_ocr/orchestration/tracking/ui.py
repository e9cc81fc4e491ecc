"""Serves MLflow's UI for the runs of a storage folder."""

import os
import socket
import sys
import time
from collections.abc import Iterator
from contextlib import ExitStack, suppress
from subprocess import PIPE, Popen
from typing import TYPE_CHECKING

from raytrain_ocr.config import load_config
from raytrain_ocr.errors import InputError, RunError
from raytrain_ocr.files.location import Location
from raytrain_ocr.files.uris import redact
from raytrain_ocr.orchestration.tracking.destination import ARTIFACTS, DATABASE, embedded_uri
from raytrain_ocr.orchestration.tracking.store.database import back_up, connect
from raytrain_ocr.orchestration.tracking.store.delivery import replay_storage, stored_runs
from raytrain_ocr.orchestration.tracking.store.views import TAG, pages_of

if TYPE_CHECKING:
    from mlflow import MlflowClient

MAX_LINKS = 10
# MLflow serves from a child process, which would outlive a `kill -9` and keep the port. So a shell
# kills the server's process group when our end of a pipe closes, which happens however we exit.
_UNTIL_INPUT_CLOSES = 'exec 3<&0; (read -r _ <&3; kill 0) & exec "$@"'
_SERVER_ENVIRONMENT = {
    "MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false",
    "MLFLOW_ENABLE_AI_GATEWAY": "false",
    "PYTHONWARNINGS": "ignore",  # They are about MLflow's own use of its libraries.
}


def ui(storage: str | os.PathLike[str] | None = None, port: int = 5000) -> None:
    """Serves MLflow's UI for the stored runs, until it is interrupted. It prints links to them.

    Args:
        storage: A folder or an S3 prefix. The default is that of the config key `storage`.
        port: The port to listen on. It listens only on 127.0.0.1.
    """
    place = Location.of(storage or load_config().storage)
    if not (place.local / DATABASE).exists() and not stored_runs(place):
        raise InputError(f"{place} holds no runs. Train first, or give another --storage.")
    try:  # The server's own error about the port would be hidden by the log level below.
        socket.create_server(("127.0.0.1", port)).close()
    except (OSError, OverflowError) as error:
        raise InputError(f"Cannot listen on port {port} ({error}). Give another --port.") from None
    client = close_abandoned_runs(place)

    # The server has no login, so it listens only on loopback. By default it starts 16 processes.
    command = ["mlflow", "server", "--backend-store-uri", embedded_uri(place), "--workers", "1"]
    command += ["--host", "127.0.0.1", "--port", str(port), "--no-serve-artifacts"]
    command += ["--default-artifact-root", (place.local / ARTIFACTS).as_uri()]
    command += ["--uvicorn-opts", "--log-level critical"]  # Its log would hide the links.
    environment = _SERVER_ENVIRONMENT | dict(os.environ)
    command = ["sh", "-c", _UNTIL_INPUT_CLOSES, "sh", sys.executable, "-m", *command]
    with suppress(KeyboardInterrupt), ExitStack() as stack:
        stack.callback(back_up, place)  # Users write notes and register models in the UI.
        server = Popen(command, stdin=PIPE, env=environment, start_new_session=True)
        stack.enter_context(server)
        while server.poll() is None and not _listens(port):
            time.sleep(0.1)
        if server.poll() is None:
            print(*_links(client, f"http://127.0.0.1:{port}"), sep="\n", flush=True)
        if status := server.wait():
            raise RunError(f"MLflow's server ended with status {status}.")


def _listens(port: int) -> bool:
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


def _links(client: "MlflowClient", address: str) -> Iterator[str]:
    yield f"MLflow is ready on {address}"
    newest = client.search_experiments(max_results=MAX_LINKS, filter_string="name != 'Default'")
    for experiment in newest:
        yield from (f"  {title}: {address}{path}" for title, path in pages_of(experiment).items())
    if any(TAG in experiment.tags for experiment in newest):
        yield 'On a page of trials, press "Override saved view", or Back will lose its columns.'
    if uri := load_config().tracking.uri:
        yield f"This shows only the storage's own database. New runs go to {redact(uri)}."


def close_abandoned_runs(storage: Location) -> "MlflowClient":
    """Brings the embedded database up to date and ends killed runs. Returns a client."""
    client = connect(None, storage)
    replay_storage(client, storage)
    return client
