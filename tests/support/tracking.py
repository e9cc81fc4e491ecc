"""Records runs in real MLflow, without Ray."""

from contextlib import contextmanager
from pathlib import Path

import mlflow.artifacts
import mlflow.pyfunc
import pytest
from mlflow import MlflowClient

from raytrain_ocr.orchestration import pyfunc
from raytrain_ocr.runs.checkpoint import WEIGHTS
from support import ROOT, fitting

STORED = ROOT / "tests/stored/v2/runs/svtr/checkpoints"


@pytest.fixture(autouse=True)
def _small_models(monkeypatch, tmp_path):
    """To copy this package into each logged model would be most of these tests' time."""
    (tmp_path / "code").mkdir()
    monkeypatch.setattr(pyfunc, "PACKAGE", tmp_path / "code")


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
    monkeypatch.setattr(module, "use_cluster", contextmanager(lambda *_: iter([None])))
    monkeypatch.setattr(module, "fit_on_workers", lambda job, *_: fitting(job.config))
