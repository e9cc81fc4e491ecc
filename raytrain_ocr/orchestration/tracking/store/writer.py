"""Turns journal events into MLflow calls. Writing an event a second time does no harm."""

import json
from collections.abc import Callable, Sequence
from contextlib import suppress
from itertools import count

import yaml
from filelock import FileLock
from mlflow import MlflowClient
from mlflow.entities import Dataset, DatasetInput, InputTag, Metric, Param, RunTag

from raytrain_ocr.config import Config, flatten
from raytrain_ocr.errors import RunError
from raytrain_ocr.files.location import Location
from raytrain_ocr.files.uris import is_server
from raytrain_ocr.orchestration.tracking import events
from raytrain_ocr.orchestration.tracking.destination import ARTIFACTS, KEY_TAG, LOCK, key_filter
from raytrain_ocr.orchestration.tracking.store import views
from raytrain_ocr.orchestration.tracking.store.artifacts import Uploader
from raytrain_ocr.runs.run_ids import register_run_id

_MAX_VALUE_LENGTH = 5000
# Without this tag, the UI guesses whether an experiment is about language models.
_EXPERIMENT_TAGS = {"mlflow.experimentKind": "custom_model_development"}


class Writer:
    """The MLflow experiment of one config. It is created if it does not exist.

    Args:
        client: A client of the server or database.
        config: Gives the experiment's name and the tracking URI.
        storage: The folder that holds the runs.
        on_progress: Called during uploads. See `Uploader`.
    """

    def __init__(
        self,
        client: MlflowClient,
        config: Config,
        storage: Location,
        on_progress: Callable[[float], None],
    ) -> None:
        self.client, self._storage = client, storage
        # A server stores artifacts itself, but a database must be told where they go.
        artifacts = None if is_server(client.tracking_uri) else (storage.local / ARTIFACTS).as_uri()
        with FileLock(storage.local / LOCK):
            name = config.tracking.experiment or config.name
            self._experiment_id = self._find_or_create_experiment(name, artifacts)
        self._upload = Uploader(client, on_progress)
        self.run_ids: dict[str, str] = {}  # By our run key, as is `model_uris`.
        self.model_uris: dict[str, str] = {}

    def find_run(self, key: str) -> str | None:
        """Returns MLflow's id of the run with our `key`, or None if there is no such run."""
        if key not in self.run_ids:
            found = self.client.search_runs([self._experiment_id], key_filter(key))
            if found:
                self.run_ids[key] = found[0].info.run_id
        return self.run_ids.get(key)

    def write(self, batch: Sequence[events.Event]) -> None:
        """Writes one event, or several log events of one run."""
        event, upload = batch[0], self._upload
        if isinstance(event, events.ModelEvent):  # If it fails, an older one must not be reported.
            self.model_uris.pop(event.run, None)
        run_id = self.find_run(event.run)
        if not run_id and isinstance(event, events.StartEvent):
            run_id = self._create_run(event)
        if not run_id:  # A user has deleted the run.
            return
        match event:
            case events.StartEvent():
                self._start_run(run_id, event)
            case events.LogEvent():
                self._log_metrics(run_id, [e for e in batch if isinstance(e, events.LogEvent)])
            case events.EndEvent():
                self._set_tags(run_id, event.tags)
                self.client.set_terminated(run_id, event.status, event.time)
                if event.checkpoints:
                    with upload.attempt(run_id, "copy of the checkpoints"):
                        upload.checkpoints(run_id, Location.of(event.checkpoints))
            case events.EvaluationEvent():
                _log_evaluation(self.client, run_id, event)
            case events.ViewEvent():
                view = views.trials_view(run_id, event.keys, event.metric, event.time)
                with upload.attempt(run_id, "saved view"):
                    self.client.set_experiment_tag(self._experiment_id, views.TAG, view)
            # A run that has trained further may have deleted the file or checkpoint of an event.
            # A later event then names the newer one.
            case events.SamplesEvent() if _exists(event.checkpoint):
                # This import is late because it loads matplotlib.
                from raytrain_ocr.orchestration.tracking.store import samples

                with upload.attempt(run_id, "sample predictions"):
                    if sheet := samples.load_or_draw_sheet(event, self._storage):
                        upload.file(run_id, samples.FILE, sheet)
            case events.FileEvent() if _exists(event.file):
                file = Location.of(event.file)
                with upload.attempt(run_id, f"copy of {file.name}"):
                    upload.file(run_id, file.name, file.read())
            case events.ModelEvent() if _exists(event.checkpoint):
                with upload.attempt(run_id, "model"):
                    model_id = upload.model(self._experiment_id, run_id, event)
                    self.model_uris[event.run] = f"models:/{model_id}"

    def _create_run(self, event: events.StartEvent) -> str:
        tags = {KEY_TAG: event.run}
        if parent_id := event.parent and self.find_run(event.parent):
            tags["mlflow.parentRunId"] = parent_id
            tags["mlflow.runColor"] = views.COLOURS[len(self.run_ids) % len(views.COLOURS)]
        created = self.client.create_run(self._experiment_id, event.time, tags, event.name)
        self.run_ids[event.run] = created.info.run_id
        return self.run_ids[event.run]

    def _start_run(self, run_id: str, event: events.StartEvent) -> None:
        logged = self.client.get_run(run_id).data.params
        params = {k: str(v)[:_MAX_VALUE_LENGTH] for k, v in flatten(event.config).items()}
        # MLflow's parameters cannot change, so a value that a resumed run changes becomes a tag.
        changed = {f"resumed_with.{k}": v for k, v in params.items() if logged.get(k, v) != v}
        new = [Param(key, value) for key, value in params.items() if key not in logged]
        self.client.log_batch(run_id, params=new)
        self._set_tags(run_id, event.tags | changed)
        self.client.update_run(run_id, "RUNNING")
        text = yaml.safe_dump(event.config, sort_keys=False, allow_unicode=True)
        with self._upload.attempt(run_id, "copy of the config"):
            self._upload.file(run_id, "config.yaml", text.encode())
        # If this fails, opening the run by its id gives an error that says what to use instead.
        with suppress(OSError, RunError):
            if _exists(folder := event.tags.get("folder", "")):
                register_run_id(run_id, Location.of(folder), self._storage, event.run)

    def _log_metrics(self, run_id: str, batch: Sequence[events.LogEvent]) -> None:
        metrics = [
            Metric(name, value, event.time, event.step)
            for event in batch
            for name, value in event.metrics.items()
        ]
        self.client.log_batch(run_id, metrics=metrics)
        self._set_tags(run_id, {k: v for event in batch for k, v in event.tags.items()})

    def _set_tags(self, run_id: str, tags: events.Tags) -> None:
        if tags:
            texts = [RunTag(key, str(value)[:_MAX_VALUE_LENGTH]) for key, value in tags.items()]
            self.client.log_batch(run_id, tags=texts)

    def _find_or_create_experiment(self, wanted: str, artifacts: str | None) -> str:
        for attempt in count(1):  # A deleted experiment keeps its name, so a number is added.
            name = wanted if attempt == 1 else f"{wanted} ({attempt})"
            found = self.client.get_experiment_by_name(name)
            if found is None:
                return str(self.client.create_experiment(name, artifacts, _EXPERIMENT_TAGS))
            if found.lifecycle_stage == "active":
                break
        assert found is not None
        return str(found.experiment_id)


def send_evaluation(client: MlflowClient, experiment: str, event: events.EvaluationEvent) -> None:
    """Writes this one event. Unlike a `Writer`, it creates nothing that a user has deleted."""
    # An experiment whose name was taken by a deleted one has a number after that name.
    experiments = client.search_experiments(max_results=50_000)
    ids = [found.experiment_id for found in experiments if found.name.startswith(experiment)]
    if not (runs := ids and client.search_runs(ids, key_filter(event.run))):
        raise RunError("it does not have this run")
    _log_evaluation(client, runs[0].info.run_id, event)


def _log_evaluation(client: MlflowClient, run_id: str, event: events.EvaluationEvent) -> None:
    metrics = [
        Metric(f"{event.prefix}/{name}", value, event.time, event.step)
        for name, value in event.scores.items()
    ]
    notes = {"data": event.source, "digest": event.digest, "settings": event.settings}
    tags = [RunTag(f"{event.prefix}/{name}", text) for name, text in notes.items() if text]
    client.log_batch(run_id, metrics=metrics, tags=tags)
    dataset = Dataset(event.name, event.digest, "local", json.dumps({"uri": event.source}))
    client.log_inputs(run_id, [DatasetInput(dataset, [InputTag("mlflow.data.context", "test")])])


def _exists(path: str) -> bool:
    return bool(path) and Location.of(path).exists()
