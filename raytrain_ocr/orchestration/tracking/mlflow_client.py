"""Connects to MLflow.

MLflow is slow to import. So it is imported inside functions, which training calls only on the
tracker's thread.
"""

import logging
import os
from pathlib import Path
from typing import TYPE_CHECKING
from urllib.parse import quote, unquote

from filelock import FileLock

from raytrain_ocr.config import load_config
from raytrain_ocr.errors import RunError, missing_package
from raytrain_ocr.files.location import Location
from raytrain_ocr.files.uris import is_server, percent_encode, redact
from raytrain_ocr.runs.run_ids import was_registered_here

if TYPE_CHECKING:
    from mlflow import MlflowClient

# Names in the storage folder.
DATABASE, ARTIFACTS, LOCK = "mlflow.db", "mlflow-artifacts", ".mlflow.lock"
BACKUP = f"{DATABASE}.backup"
REBUILDING = ".mlflow.rebuilding"  # It exists until a new database has the journals of all runs.

RUN_CHECKPOINTS = "checkpoints"  # A folder in the artifacts of a run.

KEY_TAG = "raytrain_ocr.key"  # Holds our own key of a run or model, by which a replay finds it.
ENVIRONMENT = {
    # With MLflow's own retries, one call to a server that is down blocks for minutes.
    "MLFLOW_HTTP_REQUEST_MAX_RETRIES": "0",
    "MLFLOW_HTTP_REQUEST_TIMEOUT": "30",
    "MLFLOW_DISABLE_TELEMETRY": "true",
    "MLFLOW_SUPPRESS_PRINTING_URL_TO_STDOUT": "true",
    "MLFLOW_ENABLE_ARTIFACTS_PROGRESS_BAR": "false",
    "MLFLOW_LOGGING_LEVEL": "ERROR",
    "MLFLOW_MODEL_CATALOG_URI": "",  # The server would fetch a list of language models.
    "MLFLOW_UV_AUTO_DETECT": "false",  # A logged model would include the user's uv.lock.
}


def sqlite_uri(file: Path) -> str:
    return f"sqlite:///{quote(str(file))}"


def embedded_uri(storage: Location) -> str:
    return sqlite_uri(storage.local / DATABASE)


def local_path(address: str) -> Path | None:
    """Returns the path of one of MLflow's addresses, or None if it is not on this machine."""
    if address.startswith("file://"):
        return Path(unquote(address.removeprefix("file://")))
    return Path(address) if address.startswith("/") else None


def is_link(database: Path) -> bool:
    """Returns whether a change to this file would also show under another name."""
    return database.is_symlink() or database.stat().st_nlink > 1


def key_filter(key: str) -> str:
    """Returns MLflow's search filter for the run or model with our `key`."""
    return f"tags.`{KEY_TAG}` = '{key}'"


def describe_mlflow_error(error: Exception, uri: str | None) -> str:
    """Returns the error as one line, without the secrets of the tracking URI."""
    if isinstance(error, ModuleNotFoundError) and error.name:
        return f"it {missing_package(error.name)}"
    return redact(str(error).strip(), uri).partition("\n")[0][:300] or type(error).__name__


def trusted_uri(uri: str, run: Location, given: str | None = None) -> str:
    """Returns a run's stored `tracking.uri`, with its password if `given` or the defaults have it.

    A stranger's run could name any server, and MLflow would send it the user's token.
    """
    for own in filter(None, (given, load_config().tracking.uri)):
        if redact(own) == uri:
            return own
    if uri.startswith("sqlite:") or was_registered_here(run):
        return uri
    if given:
        raise RunError(f"--tracking-uri is not the run's own address, {redact(uri)}")
    raise RunError(f"this machine has not sent the run to {redact(uri)}, so give --tracking-uri")


def mlflow_client(uri: str | None, storage: Location, as_it_is: bool = False) -> "MlflowClient":
    """Returns a client for `uri` or, if that is None, for the storage's embedded database.

    With `as_it_is`, a database that would have to be created or repaired raises RunError.
    """
    for name, value in ENVIRONMENT.items():
        os.environ.setdefault(name, value)
    from mlflow import MlflowClient

    logging.getLogger("alembic").setLevel(logging.WARNING)
    # This logger prints a database driver's errors with their secrets. They are also raised to us.
    logging.getLogger("mlflow.store.db.utils").setLevel(logging.CRITICAL)
    if uri and is_server(uri):
        return MlflowClient(percent_encode(uri))

    from raytrain_ocr.orchestration.tracking import database

    address = percent_encode(uri) if uri else embedded_uri(storage)
    if as_it_is:
        database.require_ready(address)
        return MlflowClient(address)
    if uri:
        database.prepare_external(address, storage)
    else:
        database.prepare_embedded(storage)
    with FileLock(storage.local / LOCK):  # Two processes that set up one database would crash.
        return MlflowClient(address)
