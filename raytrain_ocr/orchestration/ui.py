"""MLflow's own UI, on the runs of a storage folder."""

import json
import os
import sys
from contextlib import suppress
from typing import NoReturn

from raytrain_ocr.config import load_config, with_values
from raytrain_ocr.errors import InputError
from raytrain_ocr.location import Location
from raytrain_ocr.orchestration import identity
from raytrain_ocr.orchestration.lock import RunInUse, locked
from raytrain_ocr.orchestration.mlflow_store import ENVIRONMENT, embedded_uri
from raytrain_ocr.orchestration.tracking import Tracker


def serve(storage: Location, port: int) -> NoReturn:
    if not (storage.local / "mlflow.db").exists():
        raise InputError(f"{storage} holds no runs. Train first, or give another --storage.")
    close_abandoned_runs(storage)
    print(f"MLflow is starting on http://127.0.0.1:{port}", flush=True)
    # The server has no login, so it listens on loopback alone. Its defaults start 16 processes.
    command = ["mlflow", "server", "--backend-store-uri", embedded_uri(storage), "--workers", "1"]
    command += ["--host", "127.0.0.1", "--port", str(port), "--no-serve-artifacts"]
    command += ["--default-artifact-root", str(storage.local / "mlflow-artifacts")]
    environment = ENVIRONMENT | {"MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false"} | dict(os.environ)
    os.execve(sys.executable, [sys.executable, "-m", *command], environment)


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
