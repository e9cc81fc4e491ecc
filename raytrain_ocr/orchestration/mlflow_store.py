"""Turns journal events into MLflow calls. Each kind has its method, and a replay does no harm."""

import logging
import os
import re
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from itertools import count
from pathlib import Path
from typing import TYPE_CHECKING

import yaml
from filelock import FileLock

from raytrain_ocr.checkpoint import Checkpoint, saved_steps, step_folder
from raytrain_ocr.config import flatten
from raytrain_ocr.location import Location
from raytrain_ocr.orchestration import views
from raytrain_ocr.orchestration.journal import Event
from raytrain_ocr.orchestration.pyfunc import save_model
from raytrain_ocr.run_ids import note_run_id
from raytrain_ocr.uris import redact

if TYPE_CHECKING:
    from mlflow import MlflowClient

log = logging.getLogger(__name__)

KEY_TAG = "raytrain_ocr.key"
ENVIRONMENT = {
    # With MLflow's own retries, one call to a server that is down blocks for minutes.
    "MLFLOW_HTTP_REQUEST_MAX_RETRIES": "0",
    "MLFLOW_HTTP_REQUEST_TIMEOUT": "30",
    "MLFLOW_DISABLE_TELEMETRY": "true",
    "MLFLOW_SUPPRESS_PRINTING_URL_TO_STDOUT": "true",
    "MLFLOW_ENABLE_ARTIFACTS_PROGRESS_BAR": "false",
    "MLFLOW_LOGGING_LEVEL": "ERROR",
    "MLFLOW_MODEL_CATALOG_URI": "",  # The server would fetch a list of language models.
    "MLFLOW_UV_AUTO_DETECT": "false",  # A logged model would take the user's uv.lock along.
}
_LONGEST_VALUE = 5000
# Without it, the UI guesses whether an experiment is about language models.
_EXPERIMENT_TAGS = {"mlflow.experimentKind": "custom_model_development"}


def embedded_uri(storage: Location) -> str:
    return f"sqlite:///{storage.local / 'mlflow.db'}"


def mlflow_client(uri: str) -> "MlflowClient":
    for name, value in ENVIRONMENT.items():
        os.environ.setdefault(name, value)
    from mlflow import MlflowClient  # Slow to import, so on the writer's thread.

    logging.getLogger("alembic").setLevel(logging.WARNING)
    return MlflowClient(uri)


class MlflowStore:
    def __init__(self, uri: str | None, storage: Location, experiment: str) -> None:
        uri = uri or embedded_uri(storage)
        # A server stores artifacts itself; a bare database must be told where they go.
        artifacts = None if uri.startswith("http") else str(storage.local / "mlflow-artifacts")
        with FileLock(storage.local / ".mlflow.lock"):  # Racing to create a database crashes.
            self._client = mlflow_client(uri)
            self._experiment = self._experiment_id(experiment, artifacts)
        self._storage = storage
        self.run_ids: dict[str, str] = {}
        self.model_uris: dict[str, str] = {}

    def find(self, key: str) -> str | None:
        if key not in self.run_ids:
            found = self._client.search_runs([self._experiment], f"tags.`{KEY_TAG}` = '{key}'")
            if found:
                self.run_ids[key] = found[0].info.run_id
        return self.run_ids.get(key)

    def start(self, event: Event) -> None:
        from mlflow.entities import Param

        if not self.find(event["run"]):
            tags = {KEY_TAG: event["run"]}
            if parent := event["parent"] and self.find(event["parent"]):
                tags["mlflow.parentRunId"] = parent
                tags["mlflow.runColor"] = views.COLOURS[len(self.run_ids) % len(views.COLOURS)]
            created = self._client.create_run(self._experiment, event["time"], tags, event["name"])
            self.run_ids[event["run"]] = created.info.run_id
        run_id = self.run_ids[event["run"]]
        logged = self._client.get_run(run_id).data.params
        params = {k: str(v)[:_LONGEST_VALUE] for k, v in flatten(event["config"]).items()}
        # MLflow's parameters cannot change.
        changed = {f"resumed_with.{k}": v for k, v in params.items() if logged.get(k, v) != v}
        new = [Param(key, value) for key, value in params.items() if key not in logged]
        self._client.log_batch(run_id, params=new)
        self._tag(run_id, event["tags"] | changed)
        self._client.update_run(run_id, "RUNNING")
        text = yaml.safe_dump(event["config"], sort_keys=False, allow_unicode=True)
        with self._uploading(run_id, "copy of the config"):
            self._client.log_text(run_id, text, "config.yaml")
        if folder := event["tags"].get("folder"):
            with suppress(OSError):  # Reading by id then says what else to give.
                if Location.of(folder).exists():  # Unless it has moved since.
                    note_run_id(run_id, Location.of(folder), self._storage)

    def log(self, events: Sequence[Event]) -> None:
        """Events of one run, in as few calls as may be."""
        from mlflow.entities import Metric

        if run_id := self.find(events[0]["run"]):  # Unless a user has deleted it.
            metrics = [
                Metric(name, value, event["time"], event["step"])
                for event in events
                for name, value in event["metrics"].items()
            ]
            self._client.log_batch(run_id, metrics=metrics)
            self._tag(run_id, {k: v for event in events for k, v in event["tags"].items()})

    def end(self, event: Event) -> None:
        if run_id := self.find(event["run"]):
            self._tag(run_id, event["tags"])
            self._client.set_terminated(run_id, event["status"], event["time"])
            if event["checkpoints"]:
                with self._uploading(run_id, "copy of the checkpoints"):
                    self._upload_checkpoints(run_id, Location.of(event["checkpoints"]))

    def view(self, event: Event) -> None:
        if run_id := self.find(event["run"]):
            with self._uploading(run_id, "saved view"):
                view = views.trials_view(run_id, event["keys"], event["metric"], event["time"])
                self._client.set_experiment_tag(self._experiment, views.TAG, view)

    def samples(self, event: Event) -> None:
        # A run that has gone on since then has dropped this checkpoint, and will show a later one.
        if (run_id := self.find(event["run"])) and Location.of(event["checkpoint"]).exists():
            with self._uploading(run_id, "sample predictions"):
                from raytrain_ocr.orchestration.samples import sample_sheet  # Imports matplotlib.

                sheet = sample_sheet(event["checkpoint"], event["train"], event["val"])
                self._client.log_image(run_id, sheet, "predictions.png")

    def file(self, event: Event) -> None:
        if run_id := self.find(event["run"]):
            file = Location.of(event["file"])
            with self._uploading(run_id, f"copy of {file.name}"):
                self._client.log_text(run_id, file.read().decode(), file.name)

    def model(self, event: Event) -> None:
        self.model_uris.pop(event["run"], None)
        if (run_id := self.find(event["run"])) and Location.of(event["checkpoint"]).exists():
            with self._uploading(run_id, "model"):
                checkpoint = Checkpoint.open(Location.of(event["checkpoint"]))
                key = f"{event['run']}-step-{checkpoint.progress.step}"
                model_id = self._find_model(key) or self._log_model(key, run_id, checkpoint, event)
                self.model_uris[event["run"]] = f"models:/{model_id}"

    def _find_model(self, key: str) -> str | None:
        wanted = f"tags.`{KEY_TAG}` = '{key}' AND status = 'READY'"
        found = self._client.search_logged_models([self._experiment], wanted)
        return found[0].model_id if found else None

    def _log_model(self, key: str, run_id: str, checkpoint: Checkpoint, event: Event) -> str:
        """Through the client, since `mlflow.pyfunc.log_model` would need the global URI."""
        from mlflow.entities import LoggedModelOutput, Metric

        client, progress = self._client, checkpoint.progress
        name = re.sub(r"""[./:%"']""", "-", checkpoint.config.name)  # MLflow refuses these.
        params = client.get_run(run_id).data.params
        model = client.create_logged_model(self._experiment, name, run_id, {KEY_TAG: key}, params)
        identity = {"artifact_path": model.artifact_location, "run_id": run_id}
        try:
            with tempfile.TemporaryDirectory() as scratch:
                saved = save_model(checkpoint, Path(scratch), model_id=model.model_id, **identity)
                client.log_model_artifacts(model.model_id, str(saved))
        except Exception:
            client.delete_logged_model(model.model_id)
            raise
        scores = [
            Metric(f"best/{score}", value, event["time"], progress.step, model.model_id)
            for score, value in progress.best_metrics.items()
        ]
        client.log_batch(run_id, scores)
        client.log_outputs(run_id, [LoggedModelOutput(model.model_id, progress.step)])
        client.finalize_logged_model(model.model_id, "READY")
        return str(model.model_id)

    @contextmanager
    def _uploading(self, run_id: str, what: str) -> Iterator[None]:
        """A store that works but takes no files must still get all other records."""
        try:
            yield
        except Exception as error:
            self._client.get_run(run_id)  # If it is down, this raises and all is tried again.
            cause = redact(str(error))[:200]
            log.warning(f"MLflow took no {what} ({cause}). The run's folder is whole.")

    def _tag(self, run_id: str, tags: Event) -> None:
        from mlflow.entities import RunTag

        if tags:
            texts = [RunTag(key, str(value)[:_LONGEST_VALUE]) for key, value in tags.items()]
            self._client.log_batch(run_id, tags=texts)

    def _upload_checkpoints(self, run_id: str, run: Location) -> None:
        for folder in (step_folder(run, step) for step in saved_steps(run)):
            with tempfile.TemporaryDirectory() as scratch:
                for file in folder.children() if folder.remote else ():
                    Path(scratch, file.name).write_bytes(file.read())
                source = scratch if folder.remote else str(folder)
                self._client.log_artifacts(run_id, source, f"checkpoints/{folder.name}")

    def _experiment_id(self, wanted: str, artifacts: str | None) -> str:
        for attempt in count(1):  # A deleted experiment keeps its name.
            name = wanted if attempt == 1 else f"{wanted} ({attempt})"
            found = self._client.get_experiment_by_name(name)
            if found is None:
                return str(self._client.create_experiment(name, artifacts, _EXPERIMENT_TAGS))
            if found.lifecycle_stage == "active":
                break
        assert found is not None
        return str(found.experiment_id)
