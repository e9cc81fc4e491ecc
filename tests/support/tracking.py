"""Records runs in real MLflow, without Ray."""

import shutil
from contextlib import contextmanager
from pathlib import Path

import mlflow.artifacts
import pytest
from mlflow import MlflowClient

from raytrain_ocr import load_config
from raytrain_ocr.files.location import Location
from raytrain_ocr.orchestration.cluster.resources import Allocation
from raytrain_ocr.orchestration.tracking.destination import embedded_uri
from raytrain_ocr.orchestration.tracking.tracker import Tracker
from raytrain_ocr.runs.checkpoint import WEIGHTS, step_folder
from raytrain_ocr.runs.identity import Resumption, claim
from support import CPU, ROOT

STORED = ROOT / "tests/stored/v2/runs/svtr/checkpoints"


def record(storage, name="run", model=False, **settings):
    """A finished run, without the training. Returns its closed tracker."""
    config = load_config({"storage": str(storage), "name": name, "tracking": settings})
    run = Location.of(storage / name)
    claim(run, config, {}, Resumption(begun=False))
    tracker = Tracker(config, run)
    tracker.journal.start(name, name, None, {}, {"folder": str(run)})
    tracker.journal.log(name, 1, {"loss": 1.0}, {})
    tracker.journal.end(name, "FINISHED", {}, str(run))
    if model:
        shutil.copytree(STORED, run.local / "checkpoints", dirs_exist_ok=True)
        tracker.journal.publish(name, str(step_folder(run, 300)))
    tracker.close()
    return tracker


def mlflow_runs(storage):
    """Returns a client of the storage's database, and its runs by id."""
    client = MlflowClient(embedded_uri(Location.of(storage)))
    experiments = [experiment.experiment_id for experiment in client.search_experiments()]
    return client, {run.info.run_id: run for run in client.search_runs(experiments)}


def logged_weights(model_uri, tracking_uri, scratch):
    model = MlflowClient(tracking_uri).get_logged_model(model_uri.removeprefix("models:/"))
    folder = mlflow.artifacts.download_artifacts(model.artifact_location, dst_path=str(scratch))
    return next(Path(folder).rglob(WEIGHTS)).read_bytes()


def contents(folder):
    return {file: file.read_bytes() for file in folder.rglob("*") if file.is_file()}


@pytest.fixture
def without_ray(monkeypatch):
    """`train`, with its one worker in this process."""
    from raytrain_ocr.orchestration import train as module
    from raytrain_ocr.orchestration.cluster import connection

    monkeypatch.setattr(connection.Connection, "start", lambda *_: None)
    one_cpu = contextmanager(lambda *_: iter([Allocation(1, 1, 0)]))
    monkeypatch.setattr(module, "use_cluster", one_cpu)
    monkeypatch.setattr(module, "fit_on_workers", lambda job, stop, _: job.fit_here(CPU, stop))
