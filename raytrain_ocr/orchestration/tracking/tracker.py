"""The one MLflow writer: a thread in the driver that follows the journal."""

import logging
import threading
import time

from raytrain_ocr.config import Config
from raytrain_ocr.errors import InputError
from raytrain_ocr.location import Location
from raytrain_ocr.orchestration.tracking.delivery import Delivery, replay_storage
from raytrain_ocr.orchestration.tracking.journal import FILE, Journal
from raytrain_ocr.orchestration.tracking.journal_copy import JournalCopy
from raytrain_ocr.orchestration.tracking.mlflow_client import (
    REBUILDING,
    embedded_uri,
    mlflow_client,
)
from raytrain_ocr.orchestration.tracking.mlflow_store import MlflowStore, cause_of
from raytrain_ocr.uris import is_server, redact

log = logging.getLogger(__name__)

POLL_SECONDS, RETRY_SECONDS = 5.0, 2.0
# How long the end of a command waits for a store that has failed, or that has gone quiet.
FAILING_SECONDS = 8.0
SILENT_SECONDS = 120.0
CHECK_SECONDS = 60.0  # How long training waits to learn whether a database may be used.


class Tracker:
    def __init__(self, config: Config, run: Location) -> None:
        """Raises InputError if the database in `tracking.uri` must not be written to."""
        self.journal = Journal(run)
        self._config, self._storage = config, Location.of(config.storage)
        self._delivery: Delivery | None = None
        self._store: MlflowStore | None = None
        self._refusal: InputError | None = None
        self._failing = self._closed = False
        self._progressed_at = time.monotonic()
        self._wake, self._caught_up, self._tried = (threading.Event() for _ in range(3))
        self._checking = bool(config.tracking.uri and not is_server(config.tracking.uri))
        self._thread = threading.Thread(target=self._follow, name="mlflow", daemon=True)
        self._thread.start()
        if self._checking:
            self._tried.wait(CHECK_SECONDS)
            self._checking = False
        if self._refusal:
            raise self._refusal
        self._copy = JournalCopy(run / FILE) if run.remote else None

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
        self._progressed_at = max(self._progressed_at, time.monotonic())
        self._caught_up = caught_up = threading.Event()
        self._wake.set()
        while not self._closed and not caught_up.wait(0.1):
            patience = FAILING_SECONDS if self._failing and not self._delivery else SILENT_SECONDS
            if time.monotonic() - self._progressed_at > patience:
                self._closed = True
                log.warning(
                    f"MLflow at {self.uri} has not had every record. They are safe in "
                    f"{self.journal.run / FILE}; once it is back, the same command sends them."
                )

    def close(self) -> None:
        if self._copy:  # First, since MLflow can be rebuilt from it.
            self._copy.close()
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
                self._fail(error)
                time.sleep(RETRY_SECONDS)
                continue
            caught_up.set()
            self._wake.wait(POLL_SECONDS)

    def _catch_up(self) -> None:
        uri = self._config.tracking.uri
        if self._delivery is None:
            client = mlflow_client(uri, self._storage)
            self._tried.set()
            store = MlflowStore(client, self._config, self._storage, self._progress)
            self._delivery = Delivery(self.journal, store)
            if self._store and self._store.run_ids.items() <= store.run_ids.items():
                store.model_uris = self._store.model_uris
            self._store = store
        self._delivery.catch_up(self._delivered)
        if not uri and (self._storage.local / REBUILDING).exists():
            client = self._delivery.store.client
            replay_storage(client, self._storage, self.journal.run, self._progress)

    def _fail(self, error: Exception) -> None:
        self._delivery = None  # The database may have been replaced, so all is checked anew.
        if isinstance(error, InputError) and self._checking:
            self._refusal, self._closed = error, True
        elif not self._failing:
            cause = cause_of(error, self._config.tracking.uri)
            log.warning(f"MLflow is failing ({cause}). Records wait on disk meanwhile.")
        self._failing = True
        self._progressed_at = min(self._progressed_at, time.monotonic())
        self._tried.set()

    def _progress(self, allowance: float) -> None:
        self._progressed_at = time.monotonic() + allowance

    def _delivered(self) -> None:
        if self._failing:
            log.info("MLflow is back; sending what it missed.")
        self._progressed_at, self._failing = time.monotonic(), False
