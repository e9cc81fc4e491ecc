"""Turns journal events into MLflow calls. Writing an event a second time does no harm."""

import hashlib
import logging
import tempfile
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import partial
from itertools import count
from pathlib import Path
from typing import TYPE_CHECKING

import yaml
from filelock import FileLock

from raytrain_ocr.config import Config, flatten
from raytrain_ocr.errors import RunError
from raytrain_ocr.files.location import Location
from raytrain_ocr.files.uris import is_server
from raytrain_ocr.orchestration.tracking import views
from raytrain_ocr.orchestration.tracking.evaluations import log_evaluation
from raytrain_ocr.orchestration.tracking.events import (
    EndEvent,
    EvaluationEvent,
    Event,
    FileEvent,
    LogEvent,
    ModelEvent,
    SamplesEvent,
    StartEvent,
    Tags,
    ViewEvent,
)
from raytrain_ocr.orchestration.tracking.logged_model import find_model, log_model
from raytrain_ocr.orchestration.tracking.mlflow_client import (
    ARTIFACTS,
    KEY_TAG,
    LOCK,
    RUN_CHECKPOINTS,
    describe_mlflow_error,
    key_filter,
)
from raytrain_ocr.orchestration.tracking.uploads import Uploader
from raytrain_ocr.runs.caches import PACKS
from raytrain_ocr.runs.checkpoint import MANIFEST, Checkpoint, saved_steps, step_folder
from raytrain_ocr.runs.run_ids import register_run_id

if TYPE_CHECKING:
    from mlflow import MlflowClient

log = logging.getLogger(__name__)

_MAX_VALUE_LENGTH = 5000
# Without this tag, the UI guesses whether an experiment is about language models.
_EXPERIMENT_TAGS = {"mlflow.experimentKind": "custom_model_development"}


class MlflowStore:
    """The MLflow experiment of one config. It is created if it does not exist.

    Args:
        client: A client of the server or database.
        config: Gives the experiment's name and the tracking URI.
        storage: The folder that holds the runs.
        on_progress: Called during uploads. See `Uploader`.
    """

    def __init__(
        self,
        client: "MlflowClient",
        config: Config,
        storage: Location,
        on_progress: Callable[[float], None],
    ) -> None:
        self.client, self._storage, self._uri = client, storage, config.tracking.uri
        # A server stores artifacts itself, but a database must be told where they go.
        artifacts = None if is_server(self._uri or "") else (storage.local / ARTIFACTS).as_uri()
        with FileLock(storage.local / LOCK):
            name = config.tracking.experiment or config.name
            self._experiment_id = self._find_or_create_experiment(name, artifacts)
        self._uploader = Uploader(on_progress)
        # The digest of each uploaded checkpoint, by run id and checkpoint name.
        self._uploaded: dict[tuple[str, str], str] = {}
        self.run_ids: dict[str, str] = {}  # By our run key, as is `model_uris`.
        self.model_uris: dict[str, str] = {}

    def describe_error(self, error: Exception) -> str:
        return describe_mlflow_error(error, self._uri)

    def find_run(self, key: str) -> str | None:
        """Returns MLflow's id of the run with our `key`, or None if there is no such run."""
        if key not in self.run_ids:
            found = self.client.search_runs([self._experiment_id], key_filter(key))
            if found:
                self.run_ids[key] = found[0].info.run_id
        return self.run_ids.get(key)

    def write(self, events: Sequence[Event]) -> None:
        """Writes one event, or several log events of one run."""
        event = events[0]
        if isinstance(event, ModelEvent):  # If this model fails, an older one must not be reported.
            self.model_uris.pop(event.run, None)
        run_id = self.find_run(event.run)
        if not run_id and isinstance(event, StartEvent):
            run_id = self._create_run(event)
        if not run_id:  # A user has deleted the run.
            return
        match event:
            case StartEvent():
                self._start_run(run_id, event)
            case LogEvent():
                self._log_metrics(run_id, [e for e in events if isinstance(e, LogEvent)])
            case EndEvent():
                self._end_run(run_id, event)
            case EvaluationEvent():
                log_evaluation(self.client, run_id, event)
            case ViewEvent():
                view = views.trials_view(run_id, event.keys, event.metric, event.time)
                save = partial(self.client.set_experiment_tag, self._experiment_id, views.TAG, view)
                self._try_upload(run_id, "saved view", save)
            # A run that has trained further may have deleted the file or checkpoint of an event.
            # A later event then names the newer one.
            case SamplesEvent() if folder := _existing(event.checkpoint):
                self._attach(run_id, "sample predictions", partial(self._samples, folder, event))
            case FileEvent() if file := _existing(event.file):
                self._attach(run_id, f"copy of {file.name}", lambda: {file.name: file.read()})
            case ModelEvent() if folder := _existing(event.checkpoint):
                self._try_upload(run_id, "model", partial(self._publish, run_id, folder, event))

    def _create_run(self, event: StartEvent) -> str:
        tags = {KEY_TAG: event.run}
        if parent_id := event.parent and self.find_run(event.parent):
            tags["mlflow.parentRunId"] = parent_id
            tags["mlflow.runColor"] = views.COLOURS[len(self.run_ids) % len(views.COLOURS)]
        created = self.client.create_run(self._experiment_id, event.time, tags, event.name)
        self.run_ids[event.run] = created.info.run_id
        return self.run_ids[event.run]

    def _start_run(self, run_id: str, event: StartEvent) -> None:
        from mlflow.entities import Param

        logged = self.client.get_run(run_id).data.params
        params = {k: str(v)[:_MAX_VALUE_LENGTH] for k, v in flatten(event.config).items()}
        # MLflow's parameters cannot change, so a value that a resumed run changes becomes a tag.
        changed = {f"resumed_with.{k}": v for k, v in params.items() if logged.get(k, v) != v}
        new = [Param(key, value) for key, value in params.items() if key not in logged]
        self.client.log_batch(run_id, params=new)
        self._set_tags(run_id, event.tags | changed)
        self.client.update_run(run_id, "RUNNING")
        text = yaml.safe_dump(event.config, sort_keys=False, allow_unicode=True)
        self._attach(run_id, "copy of the config", lambda: {"config.yaml": text.encode()})
        if folder := event.tags.get("folder"):
            # If this fails, opening the run by its id gives an error that says what to use instead.
            with suppress(OSError, RunError):
                if Location.of(folder).exists():  # It may have been deleted since the event.
                    register_run_id(run_id, Location.of(folder), self._storage, event.run)

    def _log_metrics(self, run_id: str, events: Sequence[LogEvent]) -> None:
        from mlflow.entities import Metric

        metrics = [
            Metric(name, value, event.time, event.step)
            for event in events
            for name, value in event.metrics.items()
        ]
        self.client.log_batch(run_id, metrics=metrics)
        self._set_tags(run_id, {k: v for event in events for k, v in event.tags.items()})

    def _end_run(self, run_id: str, event: EndEvent) -> None:
        self._set_tags(run_id, event.tags)
        self.client.set_terminated(run_id, event.status, event.time)
        if event.checkpoints:
            upload = partial(self._upload_checkpoints, run_id, Location.of(event.checkpoints))
            self._try_upload(run_id, "copy of the checkpoints", upload)

    def _samples(self, checkpoint: Location, event: SamplesEvent) -> dict[str, bytes]:
        from raytrain_ocr.orchestration.tracking import samples  # It imports matplotlib.

        train = [self._locate_pack(folder) for folder in event.train]
        val = [self._locate_pack(folder) for folder in event.val]
        sheet = samples.load_or_draw_sheet(checkpoint, _digest(checkpoint), train, val)
        return {samples.FILE: sheet} if sheet else {}

    def _locate_pack(self, folder: str) -> Location:
        """Returns where a pack is now. A pack inside the storage moves with the storage."""
        pack = Location.of(folder)
        return self._storage / PACKS / pack.name if pack.parent.name == PACKS else pack

    def _publish(self, run_id: str, folder: Location, event: ModelEvent) -> None:
        checkpoint, key = Checkpoint.open(folder), f"{event.run}-{_digest(folder)}"
        model_id = find_model(self.client, self._experiment_id, key) or log_model(
            self.client,
            self._uploader,
            checkpoint,
            experiment_id=self._experiment_id,
            run_id=run_id,
            key=key,
            timestamp=event.time,
        )
        self.model_uris[event.run] = f"models:/{model_id}"

    def _try_upload(self, run_id: str, what: str, upload: Callable[[], object]) -> None:
        """Only warns if `upload` fails, so that a store that refuses files still gets the rest."""
        try:
            self._uploader.with_retries(upload)
        except Exception as error:
            self.client.get_run(run_id)  # If MLflow is down, this raises and the event is retried.
            log.warning(
                f"MLflow took no {what} ({self.describe_error(error)}). Nothing is missing from "
                "the run's folder. Run the same command to try again."
            )

    def _attach(self, run_id: str, what: str, files: Callable[[], Mapping[str, bytes]]) -> None:
        """Uploads what `files` returns, by name. A failure of `files` is only a warning too."""
        self._try_upload(run_id, what, lambda: self._upload_files(run_id, files()))

    def _upload_files(self, run_id: str, files: Mapping[str, bytes]) -> None:
        with tempfile.TemporaryDirectory() as scratch:
            for name, content in files.items():
                Path(scratch, name).parent.mkdir(parents=True, exist_ok=True)
                Path(scratch, name).write_bytes(content)
            self._uploader.upload_folder(Path(scratch), partial(self.client.log_artifact, run_id))

    def _upload_checkpoints(self, run_id: str, run: Location) -> None:
        for folder in (step_folder(run, step) for step in saved_steps(run)):
            with suppress(FileNotFoundError):  # A run that is still training may delete it.
                if self._uploaded.get((run_id, folder.name)) != (digest := _digest(folder)):
                    self._upload_checkpoint(run_id, folder)
                    self._uploaded[run_id, folder.name] = digest

    def _upload_checkpoint(self, run_id: str, folder: Location) -> None:
        for file in folder.children():
            name = f"{RUN_CHECKPOINTS}/{folder.name}/{file.name}"
            self._upload_files(run_id, {name: file.read()})

    def _set_tags(self, run_id: str, tags: Tags) -> None:
        from mlflow.entities import RunTag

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


def _existing(path: str) -> Location | None:
    return Location.of(path) if path and Location.of(path).exists() else None


def _digest(checkpoint: Location) -> str:
    """Returns a digest of the whole checkpoint: its manifest has the other files' checksums."""
    return hashlib.sha256((checkpoint / MANIFEST).read()).hexdigest()[:16]
