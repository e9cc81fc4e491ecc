"""Opens MLflow. It is slow to import, so that happens only here and on the writer's thread."""

import logging
import os
from pathlib import Path
from typing import TYPE_CHECKING
from urllib.parse import quote

from filelock import FileLock

from raytrain_ocr.location import Location
from raytrain_ocr.uris import is_server, percent_encode

if TYPE_CHECKING:
    from mlflow import MlflowClient

# In the storage. The last is there until a new database has had the journals of all runs.
DATABASE, ARTIFACTS = "mlflow.db", "mlflow-artifacts"
LOCK, REBUILDING = ".mlflow.lock", ".mlflow.rebuilding"
ENVIRONMENT = {
    # With MLflow's own retries, one call to a server that is down blocks for minutes.
    "MLFLOW_HTTP_REQUEST_MAX_RETRIES": "0",
    "MLFLOW_HTTP_REQUEST_TIMEOUT": "30",
    "MLFLOW_DISABLE_TELEMETRY": "true",
    "MLFLOW_SUPPRESS_PRINTING_URL_TO_STDOUT": "true",
    "MLFLOW_ENABLE_ARTIFACTS_PROGRESS_BAR": "false",
    "MLFLOW_LOGGING_LEVEL": "ERROR",
    "MLFLOW_MODEL_CATALOG_URI": "",  # The server would fetch a list of language models.
    "MLFLOW_UV_AUTO_DETECT": "false",  # A logged model would take the user's uv.lock along.
}


def sqlite_uri(file: Path) -> str:
    return f"sqlite:///{quote(str(file))}"


def embedded_uri(storage: Location) -> str:
    return sqlite_uri(storage.local / DATABASE)


def mlflow_client(uri: str | None, storage: Location) -> "MlflowClient":
    """For `tracking.uri` or, without one, for the database in the storage."""
    for name, value in ENVIRONMENT.items():
        os.environ.setdefault(name, value)
    from mlflow import MlflowClient

    logging.getLogger("alembic").setLevel(logging.WARNING)
    # It logs a database driver's errors with their secrets, and then raises them to us as well.
    logging.getLogger("mlflow.store.db.utils").setLevel(logging.CRITICAL)
    if uri and is_server(uri):
        return MlflowClient(percent_encode(uri))

    from raytrain_ocr.orchestration.tracking import database

    if uri:
        database.prepare_external(percent_encode(uri), storage)
    else:
        database.prepare_embedded(storage)
    with FileLock(storage.local / LOCK):  # Racing to set up a database crashes.
        return MlflowClient(percent_encode(uri) if uri else embedded_uri(storage))
