"""Uploads a run's files, checkpoints and model. A failure costs only that upload."""

import hashlib
import logging
import os
import re
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from mlflow import MlflowClient
from mlflow.entities import LoggedModelOutput, Metric

from raytrain_ocr.files.location import Location
from raytrain_ocr.orchestration.pyfunc import save_model
from raytrain_ocr.orchestration.tracking.destination import (
    KEY_TAG,
    RUN_CHECKPOINTS,
    describe_mlflow_error,
    key_filter,
)
from raytrain_ocr.orchestration.tracking.events import ModelEvent
from raytrain_ocr.orchestration.tracking.store import ENVIRONMENT
from raytrain_ocr.runs.checkpoint import MANIFEST, Checkpoint, saved_steps, step_folder

log = logging.getLogger(__name__)

# No client reports progress within a file, so an upload that is slower than this counts as stalled.
SLOWEST_BYTES_PER_SECOND = 10_000
RETRIES = 5
TIMEOUT_SECONDS = 600  # A server answers only after it has copied the whole file to its own store.


class Uploader:
    """Call each of its methods inside `attempt`.

    Args:
        client: A client of the server or database.
        on_progress: Called before an upload with the seconds that it may take, so that the caller
            can extend its own timeout, and with 0 after it.
    """

    def __init__(self, client: MlflowClient, on_progress: Callable[[float], None]) -> None:
        self._client, self._on_progress = client, on_progress
        self._retries = RETRIES
        self._checkpoints: dict[tuple[str, str], str] = {}  # Their digests, by run id and name.

    @contextmanager
    def attempt(self, run_id: str, what: str) -> Iterator[None]:
        """Only warns if the block fails, so that a store that refuses files still gets the rest."""
        try:
            with _requests_with(MAX_RETRIES=self._retries, TIMEOUT=TIMEOUT_SECONDS):
                yield
            self._retries = RETRIES
        except Exception as error:
            self._client.get_run(run_id)  # If MLflow is down, this raises and the event is retried.
            self._retries = 0  # Otherwise every later upload to a broken store would wait as long.
            cause = describe_mlflow_error(error, self._client.tracking_uri)
            log.warning(
                f"MLflow took no {what} ({cause}). Nothing is missing from the run's folder. Run "
                "the same command to try again."
            )

    def file(self, run_id: str, name: str, content: bytes, folder: str | None = None) -> None:
        with tempfile.TemporaryDirectory() as scratch, self._sending(len(content)):
            Path(scratch, name).write_bytes(content)
            self._client.log_artifact(run_id, os.path.join(scratch, name), folder)

    def checkpoints(self, run_id: str, run: Location) -> None:
        for folder in (step_folder(run, step) for step in saved_steps(run)):
            with suppress(FileNotFoundError):  # A run that is still training may delete it.
                if self._checkpoints.get((run_id, folder.name)) != (digest := digest_of(folder)):
                    target = f"{RUN_CHECKPOINTS}/{folder.name}"
                    for file in folder.children():
                        self.file(run_id, file.name, file.read(), target)
                    self._checkpoints[run_id, folder.name] = digest

    def model(self, experiment_id: str, run_id: str, event: ModelEvent) -> str:
        """Logs a checkpoint as a model of the run, unless MLflow has it. Returns the model's id.

        It does not call `mlflow.pyfunc.log_model`, which would need the global tracking URI.
        """
        client, folder = self._client, Location.of(event.checkpoint)
        checkpoint, key = Checkpoint.open(folder), f"{event.run}-{digest_of(folder)}"
        for found in client.search_logged_models([experiment_id], key_filter(key)):
            if found.status != "READY":  # Its process was killed during the upload.
                client.delete_logged_model(found.model_id)
            elif client.list_logged_model_artifacts(found.model_id):
                return str(found.model_id)

        name = re.sub(r"""[./:%"']""", "-", checkpoint.config.name)  # MLflow refuses these.
        params = client.get_run(run_id).data.params
        model = client.create_logged_model(experiment_id, name, run_id, {KEY_TAG: key}, params)
        model_id, progress = str(model.model_id), checkpoint.progress
        ids = {"model_id": model_id, "artifact_path": model.artifact_location, "run_id": run_id}
        try:
            with tempfile.TemporaryDirectory() as scratch:
                saved = save_model(checkpoint, Path(scratch), **ids)
                with self._sending(sum(file.stat().st_size for file in saved.rglob("*"))):
                    client.log_model_artifacts(model_id, str(saved))
        except Exception:
            client.delete_logged_model(model_id)
            raise
        scores = [
            Metric(f"best/{score}", value, event.time, progress.step, model_id)
            for score, value in progress.best_metrics.items()
        ]
        client.log_batch(run_id, scores)
        client.log_outputs(run_id, [LoggedModelOutput(model_id, progress.step)])
        client.finalize_logged_model(model_id, "READY")
        return model_id

    @contextmanager
    def _sending(self, size: int) -> Iterator[None]:
        self._on_progress(size / SLOWEST_BYTES_PER_SECOND)
        yield
        self._on_progress(0)


def digest_of(checkpoint: Location) -> str:
    """Returns a digest of the whole checkpoint: its manifest has the other files' checksums."""
    return hashlib.sha256((checkpoint / MANIFEST).read()).hexdigest()[:16]


@contextmanager
def _requests_with(**settings: int) -> Iterator[None]:
    """Changes what the user has not set. MLflow reads these only from the environment."""
    wanted = {f"MLFLOW_HTTP_REQUEST_{name}": str(value) for name, value in settings.items()}
    ours = [name for name in wanted if os.environ.get(name) == ENVIRONMENT[name]]
    os.environ.update({name: wanted[name] for name in ours})
    try:
        yield
    finally:
        os.environ.update({name: ENVIRONMENT[name] for name in ours})
