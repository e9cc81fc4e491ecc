"""Finds the MLflow servers and databases to which a stored run was sent, and connects to them."""

import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import TYPE_CHECKING, Any

from raytrain_ocr.errors import RunError
from raytrain_ocr.location import Location
from raytrain_ocr.orchestration import identity
from raytrain_ocr.orchestration.managing.folders import run_folders
from raytrain_ocr.orchestration.managing.listing import DAMAGE
from raytrain_ocr.orchestration.tracking import journal
from raytrain_ocr.orchestration.tracking.events import StartEvent, parse_event
from raytrain_ocr.orchestration.tracking.journal_copy import read_copy
from raytrain_ocr.orchestration.tracking.mlflow_client import (
    DATABASE,
    describe_mlflow_error,
    trusted_uri,
)
from raytrain_ocr.orchestration.tracking.stored_records import StoredRecords
from raytrain_ocr.run_ids import ATTEMPT, INDEX
from raytrain_ocr.uris import check_tracking_uri, redact

if TYPE_CHECKING:
    from mlflow.entities import Run


class MlflowFailed(RunError):
    """MLflow cannot be reached, or has refused a request."""


class Tracking:
    """Where one run or search was tracked. It is read from whichever of its files are whole.

    Attributes:
        ids: Its id in `run.json`, and those from before it started afresh.
        uris: Each `tracking.uri` that it has had, without secrets. The current one is first.
    """

    def __init__(self, run: Location) -> None:
        self.run = run
        self.ids: set[str] = set()
        self.uris: list[str | None] = []
        with suppress(*DAMAGE):
            record: Any = identity.read_record(run)
            self._add(record["id"], record["config"])
        for line in reversed(read_copy(run / journal.FILE).splitlines()):
            with suppress(*DAMAGE):
                if b'"start"' in line and isinstance(event := parse_event(line), StartEvent):
                    self._add(event.run, event.config)
        for entry in (run / INDEX).children():  # It has the key, even if the rest is damaged.
            with suppress(*DAMAGE):
                self._add(entry.read().decode(), None)
        # The embedded database may have it in any case, and costs little to ask.
        self.uris = list(dict.fromkeys([*self.uris, None]))

    def runs_in(self, records: StoredRecords) -> list["Run"]:
        return [run for our_id in sorted(self.ids) for run in records.runs(our_id)]

    def original_of(self, runs: list["Run"], records: StoredRecords) -> Location | None:
        """Returns the folder that these MLflow runs belong to, if this one is only a copy of it."""
        tags = [run.data.tags for run in runs if "mlflow.parentRunId" not in run.data.tags]
        tagged = [Location(each["folder"]) for each in tags if each.get("folder")]
        # After a rebuild, the tag may name the copy.
        for folder in [*tagged, *(run.folder for run in run_folders(records.storage) if tags)]:
            # A copy of a whole storage has an embedded database of its own.
            if folder.real != self.run.real and (records.uri or folder.is_within(records.storage)):
                with suppress(*DAMAGE):
                    record: Any = identity.read_record(folder)
                    if record["id"] in self.ids:
                        return folder
        return None

    def _add(self, key: str, config: dict[str, Any] | None) -> None:
        self.ids.add(re.split(f"[{ATTEMPT}-]", key)[0])
        if config:
            self.uris.append(config["tracking"]["uri"] or None)


class Stores:
    """Connects to each server or database once.

    Args:
        storage: The folder that holds the runs.
        given: A URI with its password. It is used for the runs that were sent to that address.
    """

    def __init__(self, storage: Location, given: str | None) -> None:
        check_tracking_uri(given)
        self.storage, self._given = storage, given
        self._with_secrets: dict[str | None, str | None] = {}
        self._open: dict[str | None, StoredRecords] = {}
        self._failures: dict[str | None, MlflowFailed] = {}

    def connect(self, uri: str | None, run: Location) -> StoredRecords | None:
        """Returns None if the storage has no embedded database. Raises MlflowFailed."""
        if uri in self._failures:  # Each attempt to reach a server may take a long time.
            raise self._failures[uri]
        if uri not in self._open:
            if not uri and not (self.storage.local / DATABASE).exists():
                return None
            try:
                self._with_secrets[uri] = full = uri and trusted_uri(uri, run, self._given)
            except RunError as error:
                raise MlflowFailed(f"MLflow was not asked ({error})") from None
            with self.asking(uri):
                check_tracking_uri(full)
                self._open[uri] = StoredRecords(full, self.storage)
        return self._open[uri]

    @contextmanager
    def asking(self, uri: str | None) -> Iterator[None]:
        """Turns any error into MlflowFailed. Each store and driver has its own exceptions."""
        try:
            yield
        except Exception as error:
            cause = describe_mlflow_error(error, self._with_secrets[uri])
            self._failures[uri] = MlflowFailed(f"MLflow at {self.name(uri)} failed ({cause})")
            raise self._failures[uri] from None

    def name(self, uri: str | None) -> str:
        return redact(uri) if uri else str(self.storage.local / DATABASE)


def read_if_present(file: Location) -> bytes:
    with suppress(FileNotFoundError):
        return file.read()
    return b""
