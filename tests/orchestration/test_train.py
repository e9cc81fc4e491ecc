"""`train`, from its checks to its records in real MLflow."""

import os
import signal
from dataclasses import replace
from pathlib import Path

import pytest
import torch
import yaml
from mlflow import MlflowClient
from support import (
    command_line,
    fitting,
    folder_of,
    small_config,
    weights_at,
)
from support.cluster import EXACT
from support.tracking import logged_weights, mlflow_runs, without_ray  # noqa: F401

from raytrain_ocr import InputError, Reader, train
from raytrain_ocr.config import with_values
from raytrain_ocr.files.location import Location
from raytrain_ocr.orchestration.tracking.results import Outcome
from raytrain_ocr.orchestration.tracking.ui import close_abandoned_runs
from raytrain_ocr.runs.checkpoint import WEIGHTS, Checkpoint
from raytrain_ocr.runs.identity import Resumption, claim


def test_a_run_is_interrupted_resumed_and_recorded(cluster, tmp_path, lines, monkeypatch, request):
    config = small_config(tmp_path, lines, train__steps=120, **EXACT)

    def interrupt(outcome, report, update=Outcome.update):
        update(outcome, report)
        if report.step == 4 and not report.saved:
            os.kill(os.getpid(), signal.SIGTERM)

    monkeypatch.setattr(Outcome, "update", interrupt)
    (tmp_path / "config.yaml").write_text(yaml.safe_dump(config.public()))
    assert "Interrupted" in command_line.run("train", tmp_path / "config.yaml", status=130).stderr
    (interrupted,) = mlflow_runs(tmp_path)[1].values()
    assert (interrupted.info.status, interrupted.data.tags["status"]) == ("KILLED", "interrupted")

    monkeypatch.undo()
    request.getfixturevalue("without_ray")
    with pytest.raises(InputError, match="seed was 0 and is now 1"):
        train(with_values(config, {"seed": 1}))
    early = []
    result = train(with_values(config, {"cluster.max_failures": 7}), on_result=early.append)
    assert early == [replace(result, mlflow_run_id=None, model_uri=None)]
    assert (result.status, result.step) == ("finished", 120)
    unbroken = with_values(config, {"name": "unbroken"})
    list(fitting(unbroken))
    torch.testing.assert_close(
        weights_at(config, 120), weights_at(unbroken, 120), rtol=0, atol=1e-4
    )

    client, runs = mlflow_runs(tmp_path)
    assert list(runs) == [result.mlflow_run_id] == [interrupted.info.run_id]
    run = runs[result.mlflow_run_id]
    assert (run.info.status, run.data.params["optim.lr"]) == ("FINISHED", "0.01")
    assert run.data.tags["resumed_with.cluster.max_failures"] == "7"
    assert run.data.tags["version.source"]
    assert run.data.metrics["best/cer"] == result.metrics["cer"]
    samples, seconds, speed, waiting = (
        run.data.metrics[f"train/{name}"]
        for name in ("samples", "seconds", "samples_per_second", "data_wait_share")
    )
    assert speed == pytest.approx(samples / seconds)
    assert 0 < waiting < 1
    assert run.data.metrics["time/steps"] == result.seconds["steps"] > 0
    steps = sorted(point.step for point in client.get_metric_history(run.info.run_id, "train/loss"))
    assert steps == sorted({*range(4, 121, 4), *range(15, 121, 15)})
    path = f"checkpoints/{os.path.basename(result.best_checkpoint)}"
    downloaded = client.download_artifacts(run.info.run_id, path, str(tmp_path))
    torch.testing.assert_close(
        *(Checkpoint.find(f).tensors(WEIGHTS) for f in (downloaded, result.best_checkpoint))
    )

    assert train(config) == result
    (model,) = client.search_logged_models([run.info.experiment_id])
    assert result.model_uri == f"models:/{model.model_id}"
    with pytest.raises(InputError, match=r"optim\.lr was 0\.01"):  # No step is left to apply it to.
        train(with_values(config, {"optim.lr": 0.5}))


def test_what_can_never_fit_is_refused_and_leaves_no_run_open(cluster, tmp_path, lines):
    with pytest.raises(InputError, match=r"5000 workers .* can never fit"):
        train(small_config(tmp_path, lines, cluster__workers=5000))
    assert [run.info.status for run in mlflow_runs(tmp_path)[1].values()] == ["FAILED"]


@pytest.mark.usefixtures("without_ray")
def test_a_run_cannot_take_the_name_of_the_database(tmp_path, lines):
    with pytest.raises(InputError, match="MLflow needs the name"):
        train(small_config(tmp_path, lines, name="mlflow.db"))


@pytest.mark.slow
@pytest.mark.usefixtures("without_ray")
def test_a_new_attempt_has_its_own_run_and_model(tmp_path, lines):
    config = small_config(tmp_path / "runs", lines, optim__lr=0.001, train__steps=2)
    first = train(config)
    old_weights = Path(first.best_checkpoint, WEIGHTS).read_bytes()
    (folder_of(config) / "checkpoints").delete()
    second = train(with_values(config, {"optim.lr": 0.002}))
    new_weights = Path(second.best_checkpoint, WEIGHTS).read_bytes()
    uri = f"sqlite:///{tmp_path}/runs/mlflow.db"
    assert logged_weights(second.model_uri, uri, tmp_path / "new") == new_weights != old_weights
    assert logged_weights(first.model_uri, uri, tmp_path / "old") == old_weights
    client = MlflowClient(uri)
    assert client.get_run(second.mlflow_run_id).data.params["optim.lr"] == "0.002"
    assert len(client.get_metric_history(second.mlflow_run_id, "train/loss")) == len(
        client.get_metric_history(first.mlflow_run_id, "train/loss")
    )
    assert str(Checkpoint.find(second.mlflow_run_id).folder) == second.best_checkpoint
    with pytest.raises(InputError, match="No folder"):
        Reader(first.mlflow_run_id)

    # Rebuilt, and without the packs, only the later attempt has the folder's files.
    for name in ("mlflow.db", "mlflow.db.backup", "mlflow-artifacts", ".packs"):
        Location.of(tmp_path / "runs" / name).delete()
    close_abandoned_runs(Location.of(tmp_path / "runs"))
    files = {
        run.data.params["optim.lr"]: {file.path for file in client.list_artifacts(run.info.run_id)}
        for run in client.search_runs(["1"])
    }
    assert files == {
        "0.001": {"config.yaml"},
        "0.002": {"config.yaml", "checkpoints", "predictions.png"},
    }
    assert len(client.search_logged_models(["1"])) == 1


@pytest.mark.slow
@pytest.mark.usefixtures("without_ray")
def test_a_finished_run_sends_the_records_that_its_driver_never_got(tmp_path, lines, monkeypatch):
    uri = f"sqlite:///{tmp_path}/elsewhere.db"
    monkeypatch.setenv("MLFLOW_TRACKING_URI", uri)
    config = small_config(tmp_path, lines, train__log_every=2, train__validate_every=4)
    claim(folder_of(config), config, {}, Resumption(begun=False))
    losses = {r.step: r.metrics["train/loss"] for r in fitting(config) if r.metrics}
    result, client = train(config), MlflowClient(uri)
    history = client.get_metric_history(result.mlflow_run_id, "train/loss")
    assert sorted((point.step, point.value) for point in history) == sorted(losses.items())
    assert client.get_run(result.mlflow_run_id).data.metrics["best/cer"] == result.metrics["cer"]
