"""Brings MLflow up to date with journals: that of one run, or those of a whole storage."""

import json
import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from itertools import groupby
from typing import TYPE_CHECKING

from raytrain_ocr.config import Config
from raytrain_ocr.config.stored import stored_config
from raytrain_ocr.errors import InputError, first_line
from raytrain_ocr.location import Location
from raytrain_ocr.orchestration import identity
from raytrain_ocr.orchestration.lease import is_leased
from raytrain_ocr.orchestration.lock import locked_for_replay
from raytrain_ocr.orchestration.tracking.journal import BOOKMARK, Event, Journal
from raytrain_ocr.orchestration.tracking.mlflow_client import REBUILDING
from raytrain_ocr.orchestration.tracking.mlflow_store import MlflowStore

if TYPE_CHECKING:
    from mlflow import MlflowClient

log = logging.getLogger(__name__)

# What MLflow answers for a deleted run, and for one that `mlflow gc` has since removed.
_REFUSALS = ("INVALID_PARAMETER_VALUE", "RESOURCE_DOES_NOT_EXIST")


class Delivery:
    """Of one journal to one store. A bookmark beside the journal says how far it has come."""

    def __init__(self, journal: Journal, store: MlflowStore) -> None:
        self._journal, self.store = journal, store
        self._offset, runs = _bookmark(journal)
        # A store that does not know our first run is a new one, and gets everything.
        first = next(iter(runs), None)
        if first is not None and store.find(first) == runs[first]:
            store.run_ids = runs
        else:
            self._offset = 0

    def catch_up(self, on_delivered: Callable[[], None]) -> None:
        for offset, events in self._batches():
            self._deliver(events)
            self._offset = offset
            on_delivered()
            if offset <= self._journal.path.stat().st_size:
                with suppress(OSError):  # Without it, records are only sent a second time.
                    sent = json.dumps({"offset": offset, "runs": self.store.run_ids})
                    Location.of(self._journal.path.with_name(BOOKMARK)).write(sent.encode())

    def _batches(self) -> Iterator[tuple[int, list[Event]]]:
        """Events that one call can take, and the offset that they reach."""
        while entries := self._journal.read(self._offset):
            for _, alike in groupby(entries, lambda e: e[1]["kind"] == "log" or e[0]):
                offsets, events = zip(*alike, strict=True)
                yield offsets[-1], [self._journal.with_current_paths(event) for event in events]

    def _deliver(self, events: list[Event]) -> None:
        kind = events[0]["kind"]
        for run in dict.fromkeys(event["run"] for event in events):
            its_own = [event for event in events if event["run"] == run]
            with self._unless_refused():
                getattr(self.store, kind)(its_own if kind == "log" else its_own[0])

    @contextmanager
    def _unless_refused(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            # Such as a record for a run that a user has deleted. It must not hold up the others.
            if getattr(error, "error_code", None) not in _REFUSALS:
                raise
            log.warning(f"MLflow refused a record: {self.store.cause_of(error)}")


def stored_runs(storage: Location) -> list[Location]:
    """The folders of the storage's runs and searches."""
    folders = (run for folder in storage.folders() for run in (folder, folder / identity.SEARCH))
    return [run for run in folders if (run / identity.FILE).exists()]


def replay_storage(
    client: "MlflowClient",
    storage: Location,
    own: Location | None = None,
    on_progress: Callable[[float], None] = lambda _: None,
) -> None:
    """Sends the embedded database what it lacks, and closes the runs of killed processes."""
    for run in (run for run in stored_runs(storage) if run != own):
        with locked_for_replay(run) as free:
            if not free:  # Its own process sends its records.
                continue
            try:
                config = _stored_config(run)
                if config.tracking.uri:
                    continue
                journal = Journal(run, abandoned=not is_leased(run))
            except (InputError, ValueError, KeyError) as error:
                log.warning(f"Leaving {run} out of MLflow: it is damaged ({first_line(error)}).")
                continue
            if not _has_all(client, journal):
                store = MlflowStore(client, config, storage, on_progress)
                Delivery(journal, store).catch_up(lambda: on_progress(0))
    (storage.local / REBUILDING).unlink(missing_ok=True)


def _stored_config(run: Location) -> Config:
    return stored_config(json.loads((run / identity.FILE).read())["config"])


def _has_all(client: "MlflowClient", journal: Journal) -> bool:
    """Also if a user has deleted the run or its experiment, which must not come back unasked."""
    from mlflow.exceptions import MlflowException

    offset, runs = _bookmark(journal)
    if journal.read(offset):
        return False
    try:
        return not runs or bool(client.get_run(next(iter(runs.values()))))
    except MlflowException:
        return False


def _bookmark(journal: Journal) -> tuple[int, dict[str, str]]:
    """The offset that was reached, and MLflow's id for each key."""
    with suppress(FileNotFoundError, ValueError):
        sent = json.loads(journal.path.with_name(BOOKMARK).read_bytes())
        return sent["offset"], sent["runs"]
    return 0, {}
