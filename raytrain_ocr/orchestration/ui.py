"""MLflow's own UI, on the runs of a storage folder."""

import json
import os
import socket
import sys
from contextlib import suppress
from typing import NoReturn

from raytrain_ocr.config import load_config, with_values
from raytrain_ocr.errors import InputError
from raytrain_ocr.location import Location
from raytrain_ocr.orchestration import identity
from raytrain_ocr.orchestration.lock import RunInUse, locked
from raytrain_ocr.orchestration.mlflow_store import ENVIRONMENT, embedded_uri, mlflow_client
from raytrain_ocr.orchestration.tracking import Tracker
from raytrain_ocr.orchestration.views import runs_page

LINKS = 10
_SERVER_ENVIRONMENT = {
    "MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false",
    "MLFLOW_ENABLE_AI_GATEWAY": "false",
    "PYTHONWARNINGS": "ignore",  # Of MLflow's own use of its libraries.
}


def serve(storage: Location, port: int) -> NoReturn:
    if not (storage.local / "mlflow.db").exists():
        raise InputError(f"{storage} holds no runs. Train first, or give another --storage.")
    try:  # The server's own message would be among those that it is told to keep to itself.
        socket.create_server(("127.0.0.1", port)).close()
    except (OSError, OverflowError) as error:
        raise InputError(f"Cannot listen on port {port} ({error}). Give another --port.") from None
    close_abandoned_runs(storage)
    address = f"http://127.0.0.1:{port}"
    print(f"MLflow is starting on {address}", *_links(storage, address), sep="\n", flush=True)
    # The server has no login, so it listens on loopback alone. Its defaults start 16 processes.
    command = ["mlflow", "server", "--backend-store-uri", embedded_uri(storage), "--workers", "1"]
    command += ["--host", "127.0.0.1", "--port", str(port), "--no-serve-artifacts"]
    command += ["--default-artifact-root", str(storage.local / "mlflow-artifacts")]
    command += ["--uvicorn-opts", "--log-level critical"]  # Or the links scroll away at once.
    environment = ENVIRONMENT | _SERVER_ENVIRONMENT | dict(os.environ)
    os.execve(sys.executable, [sys.executable, "-m", *command], environment)


def _links(storage: Location, address: str) -> list[str]:
    client = mlflow_client(embedded_uri(storage))
    newest = client.search_experiments(max_results=LINKS, filter_string="name != 'Default'")
    return [f"  {experiment.name}: {address}{runs_page(experiment)}" for experiment in newest]


def close_abandoned_runs(storage: Location) -> None:
    """A process that was killed outright could not say so, and its runs would show as running."""
    for folder in (child for child in storage.children() if child.is_folder()):
        for run in (folder, folder / "search"):
            if not (run / identity.FILE).exists():
                continue
            config = load_config(json.loads((run / identity.FILE).read())["config"])
            if config.tracking.uri is None:
                with suppress(RunInUse), locked(run):
                    Tracker(with_values(config, {"storage": str(storage)}), run).close()
