"""The only writer to MLflow: a thread in the driver that follows the journal."""

import logging
import threading
import time
from typing import TYPE_CHECKING

from raytrain_ocr.config import Config
from raytrain_ocr.errors import InputError
from raytrain_ocr.files.location import Location
from raytrain_ocr.files.uris import is_server, redact
from raytrain_ocr.orchestration.tracking.destination import (
    REBUILDING,
    describe_mlflow_error,
    embedded_uri,
)
from raytrain_ocr.orchestration.tracking.journal import FILE, Journal
from raytrain_ocr.orchestration.tracking.journal_copy import JournalCopy

if TYPE_CHECKING:
    from raytrain_ocr.orchestration.tracking.store.delivery import Delivery
    from raytrain_ocr.orchestration.tracking.store.writer import Writer

log = logging.getLogger(__name__)

POLL_SECONDS, RETRY_SECONDS = 5.0, 2.0
FAILING_SECONDS = 8.0  # How long `flush` waits for a store that gives errors.
SILENT_SECONDS = 120.0  # How long `flush` waits for a store that does not answer.
CHECK_SECONDS = 60.0  # How long training waits for the check of an external database.


class Tracker:
    """Opens a run's journal, and sends its events to MLflow in the background until `close`.

    Args:
        config: The run's config, with the secrets of `tracking.uri` still in it.
        run: The folder of the run or search.

    Raises:
        InputError: The database in `tracking.uri` must not be written to.
    """

    def __init__(self, config: Config, run: Location) -> None:
        self.journal = Journal(run)
        self._config, self._storage = config, Location.of(config.storage)
        self._delivery: Delivery | None = None  # It is None while there is no connection.
        self._writer: Writer | None = None
        self._check_error: InputError | None = None
        self._failing = self._closed = False
        self._progressed_at = time.monotonic()  # During an upload, this is in the future.
        self._wake = threading.Event()
        self._caught_up = threading.Event()
        self._checked = threading.Event()
        self._checking = bool(config.tracking.uri and not is_server(config.tracking.uri))
        self._thread = threading.Thread(target=self._follow, name="mlflow", daemon=True)
        self._thread.start()
        if self._checking:
            self._checked.wait(CHECK_SECONDS)
            self._checking = False
        if self._check_error:
            raise self._check_error
        self._copy = JournalCopy(run / FILE) if run.remote else None
        if self._copy:
            self.journal.sync = self._copy.sync

    @property
    def uri(self) -> str:
        """The tracking URI, without its secrets."""
        return redact(self._config.tracking.uri or "") or embedded_uri(self._storage)

    def run_id(self, key: str) -> str | None:
        """Returns MLflow's id of a run, or None if MLflow was down. Call it after `close`."""
        return self._writer.run_ids.get(key) if self._writer else None

    def model_uri(self, key: str) -> str | None:
        """Returns the URI of a run's logged model, if it has one. Call it after `close`."""
        return self._writer.model_uris.get(key) if self._writer else None

    def flush(self) -> None:
        """Waits until MLflow has every event. After a timeout, it warns and stops the thread."""
        self._progressed_at = max(self._progressed_at, time.monotonic())
        self._caught_up = caught_up = threading.Event()
        self._wake.set()
        while not self._closed and not caught_up.wait(0.1):
            timeout = FAILING_SECONDS if self._failing and not self._delivery else SILENT_SECONDS
            if time.monotonic() - self._progressed_at > timeout:
                self._closed = True
                log.warning(
                    f"MLflow at {self.uri} has not had every record. They are safe in "
                    f"{self.journal.run / FILE}. When MLflow is back, run the same command to "
                    "send them."
                )

    def close(self) -> None:
        """Sends the remaining events, and stops the thread."""
        if self._copy:  # The copy in S3 comes first, since MLflow can be rebuilt from it.
            self._copy.close()
        self.flush()
        self._closed = True
        self._wake.set()
        if self._writer and not self._config.tracking.uri:
            from raytrain_ocr.orchestration.tracking.store.database import back_up

            back_up(self._storage)

    def _follow(self) -> None:
        while not self._closed:
            self._wake.clear()
            # `flush` replaces this event, so only a pass that starts after the flush can end it.
            caught_up = self._caught_up
            try:
                self._catch_up()
            except Exception as error:  # No failure of MLflow may stop the training.
                self._on_failure(error)
                time.sleep(RETRY_SECONDS)
                continue
            caught_up.set()
            self._wake.wait(POLL_SECONDS)

    def _catch_up(self) -> None:
        from raytrain_ocr.orchestration.tracking.store import database, delivery, writer

        uri = self._config.tracking.uri
        if self._delivery is None:
            client = database.connect(uri, self._storage)
            self._checked.set()
            new = writer.Writer(client, self._config, self._storage, self._on_progress)
            self._delivery = delivery.Delivery(self.journal, new)
            # After reconnecting to the same database, the models that were logged are still valid.
            if self._writer and self._writer.run_ids.items() <= new.run_ids.items():
                new.model_uris = self._writer.model_uris
            self._writer = new
        self._delivery.catch_up(self._on_delivered)
        if not uri and (self._storage.local / REBUILDING).exists():
            client = self._delivery.writer.client
            delivery.replay_storage(client, self._storage, self.journal.run, self._on_progress)

    def _on_failure(self, error: Exception) -> None:
        self._delivery = None  # The database may have been replaced, so it is checked again.
        if isinstance(error, InputError) and self._checking:
            self._check_error, self._closed = error, True
        elif not self._failing:
            cause = describe_mlflow_error(error, self._config.tracking.uri)
            log.warning(f"MLflow is failing ({cause}). Records are kept on disk until it is back.")
        self._failing = True
        self._progressed_at = min(self._progressed_at, time.monotonic())
        self._checked.set()

    def _on_progress(self, extra_seconds: float) -> None:
        self._progressed_at = time.monotonic() + extra_seconds

    def _on_delivered(self) -> None:
        if self._failing:
            log.info("MLflow is back; sending what it missed.")
        self._progressed_at, self._failing = time.monotonic(), False
