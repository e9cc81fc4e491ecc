"""Where a run's records go: to `tracking.uri`, or to the database and artifacts in the storage."""

from contextlib import suppress
from pathlib import Path
from urllib.parse import quote, unquote

from raytrain_ocr.config import Config, load_config, with_values
from raytrain_ocr.config.schema import TrackingConfig
from raytrain_ocr.errors import RunError, missing_package
from raytrain_ocr.files.location import Location
from raytrain_ocr.files.uris import redact
from raytrain_ocr.runs import identity
from raytrain_ocr.runs.run_ids import was_registered_here

# Names in the storage folder.
DATABASE, ARTIFACTS, LOCK = "mlflow.db", "mlflow-artifacts", ".mlflow.lock"
BACKUP = f"{DATABASE}.backup"
REBUILDING = ".mlflow.rebuilding"  # It exists until a new database has the journals of all runs.

RUN_CHECKPOINTS = "checkpoints"  # A folder in the artifacts of a run.

KEY_TAG = "raytrain_ocr.key"  # Holds our own key of a run or model, by which a replay finds it.
_SQLITE = "sqlite:///"


def with_destination(config: Config, run: Location) -> Config:
    """Returns the config with the `tracking.uri` to use, including its password.

    A shell may or may not have MLFLOW_TRACKING_URI. So only the key itself moves a stored run.
    """
    uri, default = config.tracking.uri, TrackingConfig().uri
    is_given = "uri" in config.tracking.model_fields_set
    if not is_given and (run / identity.FILE).exists() and (record := identity.read_record(run)):
        with suppress(RunError):  # A stranger's server is not trusted, and `claim` tells of that.
            before = record["config"]["tracking"]["uri"]
            uri = before and trusted_uri(before, run)
    if default and uri == redact(default):  # A stored config, such as best.yaml, has no password.
        uri = default
    if uri and uri.startswith(_SQLITE):
        own = Location.of(config.storage).local / DATABASE
        if Path(unquote(uri.removeprefix(_SQLITE))).resolve() == own.resolve():
            uri = None  # Otherwise the run would be left out when that database is rebuilt.
    return with_values(config, {"tracking.uri": uri})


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


def embedded_uri(storage: Location) -> str:
    return _SQLITE + quote(str(storage.local / DATABASE))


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
