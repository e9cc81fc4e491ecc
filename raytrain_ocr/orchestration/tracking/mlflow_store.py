"""Turns journal events into MLflow calls. Each kind has its method, and a replay does no harm."""

import hashlib
import logging
import re
import tempfile
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import partial
from itertools import count
from pathlib import Path
from typing import TYPE_CHECKING

import yaml
from filelock import FileLock

from raytrain_ocr.checkpoint import MANIFEST, Checkpoint, saved_steps, step_folder
from raytrain_ocr.config import Config, flatten
from raytrain_ocr.errors import RunError, missing_package
from raytrain_ocr.location import Location
from raytrain_ocr.orchestration.pyfunc import save_model
from raytrain_ocr.orchestration.tracking import views
from raytrain_ocr.orchestration.tracking.journal import Event
from raytrain_ocr.orchestration.tracking.mlflow_client import ARTIFACTS, LOCK
from raytrain_ocr.orchestration.tracking.uploads import Uploader
from raytrain_ocr.run_ids import register_run_id
from raytrain_ocr.uris import is_server, redact

if TYPE_CHECKING:
    from mlflow import MlflowClient

log = logging.getLogger(__name__)

KEY_TAG = "raytrain_ocr.key"
_LONGEST_VALUE = 5000
# Without it, the UI guesses whether an experiment is about language models.
_EXPERIMENT_TAGS = {"mlflow.experimentKind": "custom_model_development"}


def cause_of(error: Exception, uri: str | None) -> str:
    """One line, without the secrets of the tracking URI."""
    if isinstance(error, ModuleNotFoundError) and error.name:
        return f"it {missing_package(error.name)}"
    return redact(str(error).strip(), uri).partition("\n")[0][:300] or type(error).__name__


class MlflowStore:
    def __init__(
        self,
        client: "MlflowClient",
        config: Config,
        storage: Location,
        on_progress: Callable[[float], None],
    ) -> None:
        self.client, self._storage, self._uri = client, storage, config.tracking.uri
        # A server stores artifacts itself; a bare database must be told where they go.
        artifacts = None if is_server(self._uri or "") else (storage.local / ARTIFACTS).as_uri()
        with FileLock(storage.local / LOCK):
            name = config.tracking.experiment or config.name
            self._experiment = self._experiment_id(name, artifacts)
        self._uploader = Uploader(on_progress)
        self._uploaded: dict[tuple[str, str], str] = {}  # Each run's checkpoints, by content.
        self.run_ids: dict[str, str] = {}
        self.model_uris: dict[str, str] = {}

    def cause_of(self, error: Exception) -> str:
        return cause_of(error, self._uri)

    def find(self, key: str) -> str | None:
        if key not in self.run_ids:
            found = self.client.search_runs([self._experiment], f"tags.`{KEY_TAG}` = '{key}'")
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
            created = self.client.create_run(self._experiment, event["time"], tags, event["name"])
            self.run_ids[event["run"]] = created.info.run_id
        run_id = self.run_ids[event["run"]]
        logged = self.client.get_run(run_id).data.params
        params = {k: str(v)[:_LONGEST_VALUE] for k, v in flatten(event["config"]).items()}
        # MLflow's parameters cannot change.
        changed = {f"resumed_with.{k}": v for k, v in params.items() if logged.get(k, v) != v}
        new = [Param(key, value) for key, value in params.items() if key not in logged]
        self.client.log_batch(run_id, params=new)
        self._tag(run_id, event["tags"] | changed)
        self.client.update_run(run_id, "RUNNING")
        text = yaml.safe_dump(event["config"], sort_keys=False, allow_unicode=True)
        self._attach(run_id, "copy of the config", lambda: {"config.yaml": text.encode()})
        if folder := event["tags"].get("folder"):
            with suppress(OSError, RunError):  # Reading by id then says what else to give.
                if Location.of(folder).exists():  # Unless it has been deleted since.
                    register_run_id(run_id, Location.of(folder), self._storage, event["run"])

    def log(self, events: Sequence[Event]) -> None:
        """Events of one run, in as few calls as may be."""
        from mlflow.entities import Metric

        if run_id := self.find(events[0]["run"]):  # Unless a user has deleted it.
            metrics = [
                Metric(name, value, event["time"], event["step"])
                for event in events
                for name, value in event["metrics"].items()
            ]
            self.client.log_batch(run_id, metrics=metrics)
            self._tag(run_id, {k: v for event in events for k, v in event["tags"].items()})

    def end(self, event: Event) -> None:
        if run_id := self.find(event["run"]):
            self._tag(run_id, event["tags"])
            self.client.set_terminated(run_id, event["status"], event["time"])
            if event["checkpoints"]:
                upload = partial(
                    self._upload_checkpoints, run_id, Location.of(event["checkpoints"])
                )
                self._offer(run_id, "copy of the checkpoints", upload)

    def view(self, event: Event) -> None:
        if run_id := self.find(event["run"]):
            view = views.trials_view(run_id, event["keys"], event["metric"], event["time"])
            save = partial(self.client.set_experiment_tag, self._experiment, views.TAG, view)
            self._offer(run_id, "saved view", save)

    def samples(self, event: Event) -> None:
        # A run that has gone on since then has dropped this checkpoint, and will show a later one.
        if (run_id := self.find(event["run"])) and (folder := _existing(event["checkpoint"])):
            self._attach(run_id, "sample predictions", partial(self._sample_sheet, folder, event))

    def file(self, event: Event) -> None:
        if (run_id := self.find(event["run"])) and (file := _existing(event["file"])):
            self._attach(run_id, f"copy of {file.name}", lambda: {file.name: file.read()})

    def model(self, event: Event) -> None:
        self.model_uris.pop(event["run"], None)
        if (run_id := self.find(event["run"])) and (folder := _existing(event["checkpoint"])):
            self._offer(run_id, "model", partial(self._publish, run_id, folder, event))

    def _sample_sheet(self, checkpoint: Location, event: Event) -> dict[str, bytes]:
        from raytrain_ocr.orchestration.tracking.samples import (
            FILE,
            stored_sheet,
        )  # Imports matplotlib.

        train, val = ([self._pack(pack) for pack in event[split]] for split in ("train", "val"))
        sheet = stored_sheet(checkpoint, _digest(checkpoint), train, val)
        return {FILE: sheet} if sheet else {}

    def _pack(self, folder: str) -> Location:
        """A pack of the storage's own has moved with it."""
        pack = Location.of(folder)
        return self._storage / ".packs" / pack.name if pack.parent.name == ".packs" else pack

    def _publish(self, run_id: str, folder: Location, event: Event) -> None:
        checkpoint, key = Checkpoint.open(folder), f"{event['run']}-{_digest(folder)}"
        model_id = self._find_model(key) or self._log_model(key, run_id, checkpoint, event)
        self.model_uris[event["run"]] = f"models:/{model_id}"

    def _find_model(self, key: str) -> str | None:
        for model in self.client.search_logged_models(
            [self._experiment], f"tags.`{KEY_TAG}` = '{key}'"
        ):
            if model.status != "READY":  # Its process was killed during the upload.
                self.client.delete_logged_model(model.model_id)
            elif self.client.list_logged_model_artifacts(model.model_id):
                return str(model.model_id)
        return None

    def _log_model(self, key: str, run_id: str, checkpoint: Checkpoint, event: Event) -> str:
        """Through the client, since `mlflow.pyfunc.log_model` would need the global URI."""
        from mlflow.entities import LoggedModelOutput, Metric

        client, progress = self.client, checkpoint.progress
        name = re.sub(r"""[./:%"']""", "-", checkpoint.config.name)  # MLflow refuses these.
        params = client.get_run(run_id).data.params
        model = client.create_logged_model(self._experiment, name, run_id, {KEY_TAG: key}, params)
        identity = {"artifact_path": model.artifact_location, "run_id": run_id}
        try:
            with tempfile.TemporaryDirectory() as scratch:
                saved = save_model(checkpoint, Path(scratch), model_id=model.model_id, **identity)
                self._uploader.send(saved, partial(client.log_model_artifact, model.model_id))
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

    def _offer(self, run_id: str, what: str, upload: Callable[[], object]) -> None:
        """A store that works but takes no files must still get all other records."""
        try:
            self._uploader.retrying(upload)
        except Exception as error:
            self.client.get_run(run_id)  # If it is down, this raises and all is tried again.
            log.warning(
                f"MLflow took no {what} ({self.cause_of(error)}). The run's folder is whole, and "
                "the same command tries again."
            )

    def _attach(self, run_id: str, what: str, files: Callable[[], Mapping[str, bytes]]) -> None:
        self._offer(run_id, what, lambda: self._upload(run_id, files()))

    def _upload(self, run_id: str, files: Mapping[str, bytes]) -> None:
        with tempfile.TemporaryDirectory() as scratch:
            for name, content in files.items():
                Path(scratch, name).parent.mkdir(parents=True, exist_ok=True)
                Path(scratch, name).write_bytes(content)
            self._uploader.send(Path(scratch), partial(self.client.log_artifact, run_id))

    def _tag(self, run_id: str, tags: Event) -> None:
        from mlflow.entities import RunTag

        if tags:
            texts = [RunTag(key, str(value)[:_LONGEST_VALUE]) for key, value in tags.items()]
            self.client.log_batch(run_id, tags=texts)

    def _upload_checkpoints(self, run_id: str, run: Location) -> None:
        for folder in (step_folder(run, step) for step in saved_steps(run)):
            with suppress(FileNotFoundError):  # A run that has gone on may drop it meanwhile.
                if self._uploaded.get((run_id, folder.name)) != (digest := _digest(folder)):
                    for file in folder.children():
                        self._upload(
                            run_id, {f"checkpoints/{folder.name}/{file.name}": file.read()}
                        )
                    self._uploaded[run_id, folder.name] = digest

    def _experiment_id(self, wanted: str, artifacts: str | None) -> str:
        for attempt in count(1):  # A deleted experiment keeps its name.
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
    """Of all that it holds, since the manifest has the checksums of the other files."""
    return hashlib.sha256((checkpoint / MANIFEST).read()).hexdigest()[:16]
