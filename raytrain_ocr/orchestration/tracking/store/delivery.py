"""Sends journals to MLflow: the journal of one run, or all the journals of a storage."""

import json
import logging
from collections.abc import Callable, Iterator
from contextlib import suppress
from itertools import groupby

from mlflow import MlflowClient
from mlflow.exceptions import MlflowException

from raytrain_ocr.config.stored import stored_config
from raytrain_ocr.errors import InputError, first_line
from raytrain_ocr.files.location import Location
from raytrain_ocr.orchestration.tracking.destination import REBUILDING, describe_mlflow_error
from raytrain_ocr.orchestration.tracking.events import EvaluationEvent, Event, LogEvent
from raytrain_ocr.orchestration.tracking.journal import BOOKMARK, Entry, Journal
from raytrain_ocr.orchestration.tracking.store.writer import Writer
from raytrain_ocr.runs import identity
from raytrain_ocr.runs.lease import is_leased
from raytrain_ocr.runs.lock import locked_for_replay

log = logging.getLogger(__name__)

# MLflow's error codes for a deleted run, and for a run that `mlflow gc` has removed.
_DELETED_RUN_ERRORS = ("INVALID_PARAMETER_VALUE", "RESOURCE_DOES_NOT_EXIST")


class Delivery:
    """Sends the events of one journal to one store, starting at the journal's bookmark."""

    def __init__(self, journal: Journal, writer: Writer) -> None:
        self._journal, self.writer = journal, writer
        self._offset, runs = _read_bookmark(journal)
        # A store that does not know our first run is new, so it gets the whole journal.
        first = next(iter(runs), None)
        if first is not None and writer.find_run(first) == runs[first]:
            writer.run_ids = runs
        else:
            self._offset = 0

    def catch_up(self, on_delivered: Callable[[], None]) -> None:
        """Sends every event that the store lacks, and calls `on_delivered` after each batch."""
        for batch in self._batches():
            events = [self._journal.with_current_paths(entry.event) for entry in batch]
            for run in dict.fromkeys(event.run for event in events):
                self._write([event for event in events if event.run == run])
            self._offset = batch[-1].end
            on_delivered()
            if self._offset <= self._journal.path.stat().st_size:  # Not so if the disk is full.
                bookmark = json.dumps({"offset": self._offset, "runs": self.writer.run_ids})
                with suppress(OSError):  # Then events are sent again, which does no harm.
                    Location.of(self._journal.path.with_name(BOOKMARK)).write(bookmark.encode())

    def _batches(self) -> Iterator[list[Entry]]:
        """Yields consecutive log events together, and every other event alone."""
        while entries := self._journal.read(self._offset):
            for are_logs, group in groupby(entries, lambda e: isinstance(e.event, LogEvent)):
                batch = list(group)
                yield from [batch] if are_logs else ([entry] for entry in batch)

    def _write(self, events: list[Event]) -> None:
        """Drops events that MLflow refuses, so that they do not block the events after them."""
        try:
            self.writer.write(events)
        except MlflowException as error:
            if error.error_code not in _DELETED_RUN_ERRORS:
                raise
            cause = describe_mlflow_error(error, self.writer.client.tracking_uri)
            log.warning(f"MLflow refused a record: {cause}")


def stored_runs(storage: Location) -> list[Location]:
    """Returns the folders of the storage's runs and searches."""
    runs = (run for run in identity.possible_runs(storage) if (run / identity.FILE).exists())
    return [run for run in runs if not (run / identity.REMOVING).exists()]


def replay_storage(
    client: MlflowClient,
    storage: Location,
    own: Location | None = None,
    on_progress: Callable[[float], None] = lambda _: None,
) -> None:
    """Sends the embedded database every event that it lacks, and ends the runs that were killed.

    Args:
        client: A client of the storage's embedded database.
        storage: The folder that holds the runs.
        own: A run to skip, because the caller sends its journal.
        on_progress: Called whenever there is progress. See `Uploader`.
    """
    for run in (run for run in stored_runs(storage) if run != own):
        with locked_for_replay(run) as free:
            # The process that is training it sends its events. Or it has just been removed.
            if not free or not (run / identity.FILE).exists():
                continue
            try:
                config = stored_config(json.loads((run / identity.FILE).read())["config"])
                if config.tracking.uri:
                    continue
                journal = Journal(run, abandoned=not is_leased(run))
            except (InputError, ValueError, KeyError) as error:
                log.warning(f"Leaving {run} out of MLflow: it is damaged ({first_line(error)}).")
                continue
            if not _is_delivered(client, journal):
                writer = Writer(client, config, storage, on_progress)
                Delivery(journal, writer).catch_up(lambda: on_progress(0))
    (storage.local / REBUILDING).unlink(missing_ok=True)


def _is_delivered(client: MlflowClient, journal: Journal) -> bool:
    """Returns whether MLflow has had the whole journal.

    This stays true after a user deletes the run or its experiment, so that it does not come back.
    """
    offset, runs = _read_bookmark(journal)
    pending = journal.read(offset)
    if not runs or not all(isinstance(entry.event, EvaluationEvent) for entry in pending):
        return not pending
    try:
        run = client.get_run(next(iter(runs.values())))
        return not pending or bool(run.info.lifecycle_stage == "deleted")
    except MlflowException:
        return False


def _read_bookmark(journal: Journal) -> tuple[int, dict[str, str]]:
    """Returns how many bytes of the journal MLflow has, and its id for each of our run keys."""
    with suppress(FileNotFoundError, ValueError):
        stored = json.loads(journal.path.with_name(BOOKMARK).read_bytes())
        return stored["offset"], stored["runs"]
    return 0, {}
