"""Searches on real Ray, recorded in real MLflow."""

import json
import os
import shlex
import shutil
import signal
import subprocess
import sys
from pathlib import Path
from subprocess import PIPE
from unittest import mock

import pytest
from support import (
    fitting,
    small_config,
)
from support.cluster import CUDA_ERROR, assert_cluster_becomes_idle, sane_and_wild
from support.tracking import mlflow_runs, without_ray  # noqa: F401

from raytrain_ocr import InputError, Reader, load_config, train, tune
from raytrain_ocr.config import with_values
from raytrain_ocr.files.location import Location
from raytrain_ocr.orchestration.cluster.job import Job
from raytrain_ocr.orchestration.search import controller as search
from raytrain_ocr.runs import caches
from raytrain_ocr.runs.checkpoint import Checkpoint, saved_steps

pytestmark = pytest.mark.usefixtures("cluster")


@pytest.fixture
def second_ray():
    """As another command on the same machine would start it."""
    script = (
        "import ray, sys; ray.init('local', include_dashboard=False); print(); sys.stdin.read()"
    )
    with subprocess.Popen([sys.executable, "-uc", script], stdin=PIPE, stdout=PIPE) as process:
        assert process.stdout.readline()
        yield


@pytest.mark.parametrize("workers", [1, 2])
def test_a_search_tells_a_sane_rate_from_a_wild_one(tmp_path, lines, searched, workers, request):
    storage, result = searched
    if workers > 1:
        request.getfixturevalue("second_ray")
        storage, result = tmp_path, tune(sane_and_wild(tmp_path, lines, workers))
    sane, wild = result.trials
    assert (sane.status, sane.params["optim.lr"], result.best) == ("finished", 0.002, sane)
    assert (wild.status, wild.step, wild.params["optim.lr"]) == ("diverged", 8, 10000)

    _, runs = mlflow_runs(storage)
    parent, good, bad = (runs.pop(r.mlflow_run_id) for r in (result, sane, wild))
    assert not runs
    assert [run.info.status for run in (parent, good, bad)] == ["FINISHED", "FINISHED", "FAILED"]
    assert {run.data.tags["mlflow.parentRunId"] for run in (good, bad)} == {parent.info.run_id}
    assert (bad.data.tags["status"], bad.data.tags["reason"]) == ("diverged", wild.reason)
    use = caches.read_use(Location.of(storage) / "run/search")
    assert use.complete
    assert use.entries == [f".packs/{pack.name}" for pack in (storage / ".packs").glob("?" * 24)]
    assert good.data.tags["resolved.workers"] == str(workers)
    assert parent.data.tags["best_checkpoint"] == sane.best_checkpoint
    assert Reader(storage / "run/search").evaluate(lines)["cer"] == sane.metrics["cer"]
    assert_cluster_becomes_idle()


def test_a_search_begins_with_the_run_and_ends_with_a_command(
    tmp_path, lines, monkeypatch, request
):
    monkeypatch.chdir(tmp_path)
    # The second rate is almost the config's own, and the third learns nothing.
    space = {"optim.lr": {"grid": [0.0200001, 1e-7]}}
    config = small_config(
        "my $runs", lines, tune={"space": space, "prune_after": 1, "concurrency": 1},
        train__steps=120, train__log_every=60, optim__lr=0.02, cluster__cpus_per_worker=1,
    )  # fmt: skip
    result = tune(config)
    own, twin, idle = sorted(result.trials, key=lambda trial: trial.name)
    assert own.params == result.own_params == {"optim.lr": 0.02}
    assert own.metrics == list(fitting(config))[-1].saved.best_metrics
    assert idle.status == "finished"
    assert {result.best.name, *result.tied} == {own.name, twin.name}
    page = Path(result.summary).read_text()
    assert "by less than the 40 validation samples can tell" in page
    assert f"is better than {idle.name}, by more than chance" in page

    request.getfixturevalue("without_ray")
    _, _, best, *overrides = shlex.split(result.continue_command)
    further = train(load_config(best, overrides))
    assert (further.status, further.step) == ("finished", 360)
    assert further.base_metrics == result.best.metrics
    assert further.metrics["cer"] < result.best.metrics["cer"]


def test_a_search_resumes_extends_and_prunes(tmp_path, lines):
    space = {"optim.lr": {"grid": [0.02, 1e-6]}, "optim.momentum": {"uniform": [0.8, 0.9]}}
    config = small_config(
        tmp_path, lines, tune={"space": space, "trials": 3, "concurrency": 1},
        train={"steps": 160, "validate_every": 40}, optim={"name": "muon", "lr": 0.02},
    )  # fmt: skip

    def interrupt(name, report):
        if (name, report.step) == ("trial-002", 40) and report.saved:
            os.kill(os.getpid(), signal.SIGINT)

    with pytest.raises(KeyboardInterrupt):
        tune(config, interrupt)
    _, before = mlflow_runs(tmp_path)
    assert len(before) == 4
    assert "RUNNING" not in {run.info.status for run in before.values()}

    first_steps = {}
    more = with_values(config, {"tune.trials": 4})
    result = tune(more, lambda name, report: first_steps.setdefault(name, report.step))
    assert list(first_steps) == ["trial-002", "trial-003"]
    assert first_steps["trial-002"] >= 40
    by_name = {trial.name: trial for trial in result.trials}
    assert len({trial.params["optim.momentum"] for trial in result.trials}) == 4
    for slow in (by_name["trial-001"], by_name["trial-003"]):
        assert (slow.status, slow.step) == ("pruned", 40)
        assert Reader(slow.best_checkpoint).evaluate(lines)["cer"] == slow.metrics["cer"]
    assert result.best.metrics["cer"] == min(trial.metrics["cer"] for trial in result.trials)
    _, after = mlflow_runs(tmp_path)
    assert len(after) == 5
    assert set(before) < set(after)
    with pytest.raises(InputError, match=r"train\.steps was 160"):
        tune(with_values(more, {"train.steps": 200}))


def test_a_search_survives_its_trials_and_the_best_score_ever_wins(tmp_path, lines, monkeypatch):
    """The first trial resumes beyond its journal. The others have made-up scores, and one fails."""
    curves = {"trial-001": [8, 6, 5], "trial-002": [9, 3, 9], "trial-003": [2, 7, 7]}
    (broken := tmp_path / "broken").touch()

    class Scripted(Job):
        def fit_here(self, device):
            from raytrain_ocr.training.validation import Validator

            (self.folder / "reused").write(b"%d" % ("train_images" in vars(self.cache.data)))
            if self.folder.name == "trial-003" and broken.exists():
                yield next(super().fit_here(device))
                raise RuntimeError(CUDA_ERROR)
            if curve := curves.get(self.folder.name):
                scores = [{"cer": n / 100, "accuracy": 0, "samples": 40} for n in curve]
                with mock.patch.object(Validator, "_scores", side_effect=scores):
                    yield from super().fit_here(device)
            else:
                next(report for report in super().fit_here(device) if report.saved and report.step)
                yield from super().fit_here(device)

    monkeypatch.setattr(search, "Job", Scripted)
    config = small_config(
        tmp_path, lines, tune={"trials": 4, "prune_after": 1, "concurrency": 1},
        train={"steps": 6, "validate_every": 2, "log_every": 1}, cluster__max_failures=0,
    )  # fmt: skip
    folder = tmp_path / "run/search"

    def assert_winner(result, name, step, error):
        best = str(folder / name / f"checkpoints/step-{step:08d}")
        assert (result.best.best_checkpoint, result.best.metrics["cer"]) == (best, error)
        assert str(Checkpoint.find(folder).folder) == best
        assert load_config(folder / "best.yaml").optim.lr == result.best.params["optim.lr"]
        parent = mlflow_runs(tmp_path)[1][result.mlflow_run_id].data
        assert (parent.tags["best_checkpoint"], parent.metrics["best/cer"]) == (best, error)

    first = tune(config)
    assert_winner(first, "trial-002", step=4, error=0.03)
    *_, unheard, failed = first.trials
    assert (failed.name, failed.status) == ("trial-003", "failed")
    assert failed.reason.startswith("RuntimeError: CUDA error: misaligned address")
    assert [file.read_text() for file in sorted(folder.glob("*/reused"))] == ["0", "1", "1", "1"]
    client, _ = mlflow_runs(tmp_path)
    for name, every in {"train/loss": 1, "val/cer": 2}.items():
        history = client.get_metric_history(unheard.mlflow_run_id, name)
        assert sorted(point.step for point in history) == [*range(every, 7, every)]
    stored = json.loads((folder / "trial-000/trial.json").read_text())
    assert [round(percent) for percent, _ in stored["curve"]] == [33, 67, 100]

    # A winner without checkpoints trains again, as does a failed trial, and one trial is new.
    shutil.rmtree(folder / "trial-002/checkpoints")
    broken.unlink()
    ran = set()
    more = tune(with_values(config, {"tune.trials": 5}), lambda name, _: ran.add(name))
    assert ran == {"trial-002", "trial-003", "trial-004"}
    assert [trial.metrics["cer"] for trial in more.trials[:3]] == [0.02, 0.03, 0.05]
    assert len({trial.params["optim.lr"] for trial in more.trials}) == 5
    assert_winner(more, "trial-003", step=2, error=0.02)
    assert (more.mlflow_run_id, len(mlflow_runs(tmp_path)[1])) == (first.mlflow_run_id, 7)
    assert more.best.model_uri not in (None, first.best.model_uri)
    assert saved_steps(Location.of(folder / "trial-002"))
    assert more.trials[1].mlflow_run_id != first.best.mlflow_run_id
