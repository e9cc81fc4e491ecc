"""Chooses where a run's records go: to `tracking.uri`, where they went, or to the default."""

from contextlib import suppress
from pathlib import Path
from urllib.parse import unquote

from raytrain_ocr.config import Config, with_values
from raytrain_ocr.config.schema import TrackingConfig
from raytrain_ocr.errors import RunError
from raytrain_ocr.files.location import Location
from raytrain_ocr.files.uris import redact
from raytrain_ocr.orchestration.tracking.mlflow_client import DATABASE, trusted_uri
from raytrain_ocr.runs import identity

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
