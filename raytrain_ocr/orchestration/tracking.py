"""The one MLflow writer: a thread in the driver that follows the journal."""

import json
import logging
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from itertools import groupby

from raytrain_ocr.config import Config
from raytrain_ocr.location import Location
from raytrain_ocr.orchestration.journal import Event, Journal
from raytrain_ocr.orchestration.mlflow_store import MlflowStore, embedded_uri
from raytrain_ocr.uris import redact

log = logging.getLogger(__name__)

POLL_SECONDS, RETRY_SECONDS = 5.0, 2.0
# How long the end of a command waits for a store that has failed, or that has gone quiet.
FAILING_SECONDS = 8.0
SILENT_SECONDS = 120.0
# What MLflow answers for a deleted run, and for one that `mlflow gc` has since removed.
_REFUSALS = ("INVALID_PARAMETER_VALUE", "RESOURCE_DOES_NOT_EXIST")


class Tracker:
    def __init__(self, config: Config, run: Location) -> None:
        self.journal = Journal(run.local)
        self._config, self._storage = config, Location.of(config.storage)
        self._bookmark = Location.of(run.local / "journal.sent")
        self._store: MlflowStore | None = None
        self._offset: int | None = None
        self._failing = False
        self._progressed_at = time.monotonic()
        self._wake, self._caught_up = threading.Event(), threading.Event()
        self._closed = False
        self._thread = threading.Thread(target=self._follow, name="mlflow", daemon=True)
        self._thread.start()

    @property
    def uri(self) -> str:
        return redact(self._config.tracking.uri or "") or embedded_uri(self._storage)

    def run_id(self, key: str) -> str | None:
        """After `close`; None if MLflow could not be reached."""
        return self._store.run_ids.get(key) if self._store else None

    def model_uri(self, key: str) -> str | None:
        return self._store.model_uris.get(key) if self._store else None

    def flush(self) -> None:
        """Waits until MLflow has every record. If it gives up on that, the writer ends."""
        self._progressed_at = time.monotonic()
        self._caught_up = caught_up = threading.Event()
        self._wake.set()
        while not self._closed and not caught_up.wait(0.1):
            patience = FAILING_SECONDS if self._failing else SILENT_SECONDS
            if time.monotonic() - self._progressed_at > patience:
                self._closed = True
                log.warning(
                    f"MLflow at {self.uri} has not had every record. They are safe in "
                    f"{self.journal.path}; once it is back, the same command sends them."
                )

    def close(self) -> None:
        self.flush()
        self._closed = True
        self._wake.set()

    def _follow(self) -> None:
        while not self._closed:
            self._wake.clear()
            caught_up = self._caught_up  # Only a round that begins after a flush can answer it.
            try:
                self._catch_up()
            except Exception as error:  # Whatever ails MLflow must not reach the training.
                if not self._failing:
                    cause = redact(str(error).strip().partition("\n")[0])[:160]
                    log.warning(f"MLflow is failing ({cause}). Records wait on disk meanwhile.")
                self._failing = True
                time.sleep(RETRY_SECONDS)
                continue
            caught_up.set()
            self._wake.wait(POLL_SECONDS)

    def _catch_up(self) -> None:
        tracking = self._config.tracking
        experiment = tracking.experiment or self._config.name
        store = self._store = self._store or MlflowStore(tracking.uri, self._storage, experiment)
        if self._offset is None:
            self._offset = self._sent_before(store)
        for offset, events in self._deliveries(self._offset):
            _deliver(store, events)
            if self._failing:
                log.info("MLflow is back; sending what it missed.")
            self._offset, self._progressed_at, self._failing = offset, time.monotonic(), False
            if offset <= self.journal.path.stat().st_size:
                with suppress(OSError):  # Without it, records are only sent a second time.
                    self._bookmark.write(
                        json.dumps({"offset": offset, "runs": store.run_ids}).encode()
                    )

    def _sent_before(self, store: MlflowStore) -> int:
        """A store that does not know our first run is a new one, and gets everything."""
        sent = json.loads(self._bookmark.read()) if self._bookmark.exists() else {"runs": {}}
        first = next(iter(sent["runs"]), None)
        if first is None or store.find(first) != sent["runs"][first]:
            return 0
        store.run_ids = sent["runs"]
        return int(sent["offset"])

    def _deliveries(self, offset: int) -> Iterator[tuple[int, list[Event]]]:
        """Events that one call can take, and the offset that they reach."""
        while entries := self.journal.read(offset):
            for _, alike in groupby(entries, lambda e: e[1]["kind"] == "log" or e[0]):
                offsets, events = zip(*alike, strict=True)
                offset = offsets[-1]
                yield offset, list(events)


def _deliver(store: MlflowStore, events: list[Event]) -> None:
    kind = events[0]["kind"]
    for run in dict.fromkeys(event["run"] for event in events):
        its_own = [event for event in events if event["run"] == run]
        with _unless_refused():
            getattr(store, kind)(its_own if kind == "log" else its_own[0])


@contextmanager
def _unless_refused() -> Iterator[None]:
    try:
        yield
    except Exception as error:
        # Such as a record for a run that a user has deleted. It must not hold up the others.
        if getattr(error, "error_code", None) not in _REFUSALS:
            raise
        log.warning(f"MLflow refused a record: {redact(str(error))[:200]}")
