"""Asks the MLflow servers and databases to which a stored run was sent. It changes none of them."""

import shlex
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from raytrain_ocr.errors import RunError
from raytrain_ocr.files.location import Location
from raytrain_ocr.files.uris import check_tracking_uri, redact
from raytrain_ocr.orchestration.managing.dependants import Dependants
from raytrain_ocr.orchestration.managing.history import Start
from raytrain_ocr.orchestration.tracking.destination import (
    BACKUP,
    DATABASE,
    describe_mlflow_error,
    trusted_uri,
)
from raytrain_ocr.orchestration.tracking.store.records import RunRecords, StoredRecords


class MlflowFailed(RunError):
    """MLflow cannot be reached, or has refused a request."""


def tracking_uris(starts: Sequence[Start]) -> list[str | None]:
    """Returns each `tracking.uri` that a run has had, and None for the embedded database."""
    return list(
        dict.fromkeys([*(each.config.get("tracking.uri") or None for each in starts), None])
    )


class Stores:
    """Connects to each server or database once, and adds its registered models to `dependants`.

    Args:
        storage: The folder that holds the runs.
        given: A URI with its password. It is used for the runs that were sent to that address.
    """

    def __init__(self, storage: Location, given: str | None, dependants: Dependants) -> None:
        check_tracking_uri(given)
        self._storage, self._given, self._dependants = storage, given, dependants
        self._with_secrets: dict[str | None, str | None] = {None: None}
        self._open: dict[str | None, StoredRecords] = {}
        self._failures: dict[str | None, MlflowFailed] = {}

    def find(self, uri: str | None, run: Location, ids: set[str]) -> RunRecords | None:
        """Returns None if the storage has no embedded database. Raises MlflowFailed."""
        if uri in self._failures:  # Each attempt to reach a server may take a long time.
            raise self._failures[uri]
        if not uri and not any((self._storage.local / n).exists() for n in (DATABASE, BACKUP)):
            return None
        if uri and uri not in self._open:
            try:
                self._with_secrets[uri] = trusted_uri(uri, run, self._given)
            except RunError as error:
                raise MlflowFailed(f"MLflow was not asked ({error})") from None
        with self.asking(uri):
            if uri not in self._open:
                check_tracking_uri(self._with_secrets[uri])
                self._open[uri] = StoredRecords(self._with_secrets[uri], self._storage)
                for version in self._open[uri].versions:
                    self._dependants.add(version.source, f"it is registered as {version.title}")
            return self._open[uri].find(ids)

    @contextmanager
    def asking(self, uri: str | None) -> Iterator[None]:
        """Turns any error into MlflowFailed. Each store and driver has its own exceptions."""
        try:
            yield
        except Exception as error:
            cause = describe_mlflow_error(error, self._with_secrets[uri])
            storage = shlex.quote(str(self._storage))
            cause += "" if uri else f"; `raytrain-ocr ui --storage {storage}` repairs it"
            self._failures[uri] = MlflowFailed(f"MLflow at {self.name(uri)} failed ({cause})")
            raise self._failures[uri] from None

    def name(self, uri: str | None) -> str:
        return redact(uri) if uri else str(self._storage.local / DATABASE)
