"""Runs and searches on real Ray, recorded in real MLflow."""

import json
import math
import os
import shlex
import signal
import subprocess
import sys
import time
from contextlib import nullcontext
from dataclasses import replace
from pathlib import Path
from subprocess import PIPE
from unittest import mock

import psutil
import pytest
import torch
import yaml
from mlflow import MlflowClient
from support import (
    FAMILIES,
    command_line,
    fitting,
    folder_of,
    packed,
    small_config,
    weights_at,
    write_lines,
)
from support.cluster import assert_cluster_becomes_idle, sane_and_wild

from raytrain_ocr import InputError, Reader, load_config, train, tune
from raytrain_ocr.config import with_values
from raytrain_ocr.files.location import Location
from raytrain_ocr.orchestration.cluster import workers
from raytrain_ocr.orchestration.cluster.resources import Allocation
from raytrain_ocr.orchestration.cluster.workers import Job, fit_on_workers
from raytrain_ocr.orchestration.search import controller as search
from raytrain_ocr.runs import caches
from raytrain_ocr.runs.checkpoint import WEIGHTS, Checkpoint

pytestmark = pytest.mark.usefixtures("cluster")

# With SGD, an error in the scale of the gradient shows in the weights; AdamW would hide it.
EXACT = {"optim": {"name": "sgd", "lr": 0.01, "clip": None}, "train__freeze_batch_norm": True}


def mlflow_runs(storage):
    client = MlflowClient(f"sqlite:///{storage}/mlflow.db")
    experiments = [experiment.experiment_id for experiment in client.search_experiments()]
    return client, {run.info.run_id: run for run in client.search_runs(experiments)}


def assert_same_weights(one, other, step=8):
    torch.testing.assert_close(weights_at(one, step), weights_at(other, step), rtol=1e-4, atol=1e-5)


def test_workers_and_accumulation_change_nothing(tmp_path, lines):
    """One set of workers runs every case, since starting them takes far longer than training."""
    seven = str(write_lines(tmp_path, 7))
    references = [
        small_config(tmp_path, lines, model, name=family, data__val=seven, **EXACT)
        for family, model in FAMILIES.items()
    ]
    cases = [
        (
            reference,
            with_values(reference, {"name": f"{reference.name}-{n}", "train.micro_batch_size": n}),
        )
        for reference in references
        for n in (5, 2)
    ]
    poisoned = small_config(tmp_path, lines, name="poisoned", train__log_every=1, train__steps=4)
    data = packed(references[0])
    runs = [(config, folder_of(config)) for _, config in cases]
    poisoned_run = folder_of(poisoned)

    class Cases(Job):
        def fit_here(self, device, should_stop):
            from raytrain_ocr.training import distributed as group
            from raytrain_ocr.training import plan, trainer
            from raytrain_ocr.training.report import Report

            ranks = group.DistributedContext.current(device)
            # Ray's own port, which needs its token, is the one that this process opened first.
            sockets = sorted(psutil.Process().net_connections(), key=lambda each: each.fd)
            _, *of_pytorch = (each.laddr.ip for each in sockets if each.status == "LISTEN")
            assert set(of_pytorch) == {"127.0.0.1"}, of_pytorch
            for config, run in runs:
                list(trainer.fit(config, data, run, ranks))

            made = trainer.Trainer(plan.make_plan(poisoned, data), ranks)
            model, outcomes = made.plain_step.model, []
            for step in range(4):
                factor = math.inf if (ranks.rank, step) == (1, 2) else 1
                hook = model.encoder.register_forward_pre_hook(lambda _, x, f=factor: x[0] * f)
                skipped = made.plain_step(made.loader.batch(step), step, 0.01).skipped.item()
                hook.remove()
                finite = all(tensor.isfinite().all() for tensor in model.state_dict().values())
                outcomes.append([skipped, finite, sum(p.sum().item() for p in model.parameters())])
            yield Report(4, 4, notes=(json.dumps(ranks.all_gather(outcomes)),), status="finished")

    (report,) = fit_on_workers(Cases(poisoned, data, poisoned_run, Allocation(2, 1, 0)))

    for reference, config in cases:
        *_, alone = fitting(reference)
        assert_same_weights(reference, config)
        scores = Reader(str(folder_of(config))).evaluate(seven)  # From 2 workers, on 1.
        (on_two,) = fitting(config)
        assert on_two.saved.best_metrics["samples"] == 7
        best = on_two.saved.best_metrics
        assert best == pytest.approx({name: scores[name] for name in best})
        assert on_two.saved.best_metrics == pytest.approx(alone.saved.best_metrics, rel=1e-3)

    first, second = json.loads(report.notes[0])
    assert first == second
    assert [(skipped, finite) for skipped, finite, _ in first] == [(0, 1), (0, 1), (1, 1), (0, 1)]
    assert first[0][2] != first[1][2] == first[2][2] != first[3][2]
    assert_cluster_becomes_idle()


def test_a_run_is_interrupted_resumed_on_more_workers_and_recorded(tmp_path, lines, monkeypatch):
    config = small_config(tmp_path, lines, train__steps=120, **EXACT)

    def interrupt(name, report):
        if report.step == 4:
            os.kill(os.getpid(), signal.SIGTERM)

    monkeypatch.setattr(
        "raytrain_ocr.cli.training_output.live_progress", lambda _: nullcontext(interrupt)
    )
    (tmp_path / "config.yaml").write_text(yaml.safe_dump(config.public()))
    assert "Interrupted" in command_line.run("train", tmp_path / "config.yaml", status=130).stderr
    (interrupted,) = mlflow_runs(tmp_path)[1].values()
    assert (interrupted.info.status, interrupted.data.tags["status"]) == ("KILLED", "interrupted")

    with pytest.raises(InputError, match="seed was 0 and is now 1"):
        train(with_values(config, {"seed": 1}))
    early = []
    result = train(with_values(config, {"cluster.workers": 2}), on_result=early.append)
    assert early == [replace(result, mlflow_run_id=None, model_uri=None)]
    assert (result.status, result.step) == ("finished", 120)
    unbroken = with_values(config, {"name": "unbroken"})
    list(fitting(unbroken))
    torch.testing.assert_close(
        weights_at(config, 120), weights_at(unbroken, 120), rtol=0, atol=1e-3
    )

    client, runs = mlflow_runs(tmp_path)
    assert list(runs) == [result.mlflow_run_id] == [interrupted.info.run_id]
    run = runs[result.mlflow_run_id]
    assert (run.info.status, run.data.params["optim.lr"]) == ("FINISHED", "0.01")
    assert run.data.tags["resolved.workers"] == run.data.tags["resumed_with.cluster.workers"] == "2"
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


def test_a_search_begins_with_the_run_and_ends_with_a_command(tmp_path, lines, monkeypatch):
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
    assert "by less than the 40 validation lines can tell" in page
    assert f"is better than {idle.name}, by more than chance" in page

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


def test_the_best_score_ever_wins_and_a_finished_search_is_extended(tmp_path, lines, monkeypatch):
    curves = {"trial-000": [8, 6, 5], "trial-001": [9, 3, 9], "trial-002": [2, 7, 7]}

    class Scripted(Job):
        def fit_here(self, device):
            from raytrain_ocr.training.validation import Validator

            scores = [{"cer": n, "accuracy": 0, "samples": 40} for n in curves[self.folder.name]]
            with mock.patch.object(Validator, "_scores", side_effect=scores):
                yield from super().fit_here(device)

    monkeypatch.setattr(search, "Job", Scripted)
    config = small_config(
        tmp_path, lines, tune={"trials": 2, "prune_after": 1, "concurrency": 1},
        train={"steps": 3, "validate_every": 1},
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
    assert_winner(first, "trial-001", step=2, error=3)

    ran = set()
    more = tune(with_values(config, {"tune.trials": 3}), lambda name, _: ran.add(name))
    assert ran == {"trial-002"}
    assert [trial.metrics["cer"] for trial in more.trials] == [2, 3, 5]
    assert len({trial.params["optim.lr"] for trial in more.trials}) == 3
    assert_winner(more, "trial-002", step=1, error=2)
    assert (more.mlflow_run_id, len(mlflow_runs(tmp_path)[1])) == (first.mlflow_run_id, 4)
    assert more.best.model_uri not in (None, first.best.model_uri)


CUDA_ERROR = (
    "CUDA error: misaligned address\nCompile with `TORCH_USE_CUDA_DSA` to enable assertions."
)


@pytest.mark.parametrize("count", [1, 2])
def test_workers_restart_after_a_stall_an_error_or_a_death(tmp_path, lines, monkeypatch, count):
    """The last rank breaks. With two, the first one then waits for it in a reduction."""
    monkeypatch.setattr(workers, "STALL_SECONDS", 6)
    faults = ["stall", "error", "death"][: 4 - count]
    for fault in faults:
        (tmp_path / fault).touch()

    class Faulty(Job):
        def fit_here(self, device, should_stop):
            fault = next((name for name in faults if (tmp_path / name).exists()), None)
            last_rank = count == 1 or torch.distributed.get_rank() == 1
            for report in super().fit_here(device, should_stop):
                yield report
                if last_rank and fault and report.step >= 8:
                    (tmp_path / fault).unlink()
                    if fault == "error":
                        raise RuntimeError(CUDA_ERROR)
                    os.kill(os.getpid(), signal.SIGSTOP if fault == "stall" else signal.SIGKILL)

    config = small_config(tmp_path, lines, train={"steps": 40, "validate_every": 4})
    reports = list(
        fit_on_workers(Faulty(config, packed(config), folder_of(config), Allocation(count, 1, 0)))
    )
    causes = [note for report in reports for note in report.notes if "Restarting" in note]
    assert (reports[-1].status, len(causes)) == ("finished", len(faults))
    assert "no progress for 6 s" in causes[0]
    assert "RuntimeError: CUDA error: misaligned address (test_ray.py" in causes[1]
    assert_cluster_becomes_idle()


def test_a_slow_worker_is_not_taken_for_a_stalled_one(tmp_path, lines, monkeypatch):
    monkeypatch.setattr(workers, "STALL_SECONDS", 5)

    class Slow(Job):
        def fit_here(self, device, should_stop):
            for _ in range(16):
                (lambda: time.sleep(0.5))()
            yield from super().fit_here(device, should_stop)

    config = small_config(tmp_path, lines, cluster__max_failures=0)
    *_, last = fit_on_workers(Slow(config, packed(config), folder_of(config), Allocation(1, 1, 0)))
    assert last.status == "finished"


def test_a_failed_trial_gives_its_own_error(tmp_path, lines, monkeypatch):
    class Broken(Job):
        def fit_here(self, device):
            yield next(super().fit_here(device))
            raise RuntimeError(CUDA_ERROR)

    monkeypatch.setattr(search, "Job", Broken)
    (trial,) = tune(small_config(tmp_path, lines, tune__trials=1, cluster__max_failures=0)).trials
    assert trial.status == "failed"
    assert trial.reason.startswith("RuntimeError: CUDA error: misaligned address")


def test_a_trial_that_resumes_beyond_its_journal_brings_the_lost_records(
    tmp_path, lines, monkeypatch
):
    class Unheard(Job):
        def fit_here(self, device):
            if not (self.folder / "checkpoints").exists():
                for report in super().fit_here(device):
                    if report.saved and report.step == 8:
                        break
            yield from super().fit_here(device)

    monkeypatch.setattr(search, "Job", Unheard)
    train_keys = {"steps": 16, "log_every": 2, "validate_every": 8}
    trial = tune(small_config(tmp_path, lines, tune__trials=1, train=train_keys)).best
    client, _ = mlflow_runs(tmp_path)
    for name, every in {"train/loss": 2, "val/cer": 8}.items():
        history = client.get_metric_history(trial.mlflow_run_id, name)
        assert sorted(point.step for point in history) == [*range(every, 17, every)]
    stored = json.loads((tmp_path / "run/search/trial-000/trial.json").read_text())
    assert [percent for percent, _ in stored["curve"]] == [50, 100]


def test_the_next_trial_in_a_process_reuses_its_decoded_images(tmp_path, lines, monkeypatch):
    class Noting(Job):
        def fit_here(self, device):
            (self.folder / "reused").write(b"%d" % ("train_images" in vars(self.cache.data)))
            yield from super().fit_here(device)

    monkeypatch.setattr(search, "Job", Noting)
    tune(small_config(tmp_path, lines, tune={"trials": 2, "concurrency": 1}))
    assert [file.read_text() for file in sorted(tmp_path.glob("run/search/*/reused"))] == ["0", "1"]


def test_what_can_never_fit_is_refused_and_leaves_no_run_open(tmp_path, lines):
    with pytest.raises(InputError, match=r"5000 workers .* can never fit"):
        train(small_config(tmp_path, lines, cluster__workers=5000))
    assert [run.info.status for run in mlflow_runs(tmp_path)[1].values()] == ["FAILED"]


def test_workers_start_again_without_graphs_if_one_cannot_record(cluster, tmp_path, lines):
    """Its partner is left waiting inside an all-reduce, where no message would reach it."""

    class Replaying(Job):
        def enter_worker(self, device):
            from raytrain_ocr.training.acceleration import accelerated_step, cuda_graph_step

            def record(work):
                if dist.rank:
                    raise torch.OutOfMemoryError("no memory")
                return work()

            def start(fast, batch):
                fast._started = True
                if self.config.train.graph:
                    fast._graph_step = cuda_graph_step.CudaGraphStep(fast._step, record, [])

            dist, accelerated_step.AcceleratedStep.start = Job.enter_worker(self, device), start
            return dist

    config = small_config(tmp_path, lines, train__steps=24, cluster__max_failures=0)
    job = Replaying(config, packed(config), folder_of(config), Allocation(2, 1, 0))
    reports = list(fit_on_workers(job))
    notes = [note for report in reports for note in report.notes if "CUDA graphs" in note]
    assert len(notes) == 1 and "recording failed (no memory)" in notes[0]
    assert (reports[-1].status, reports[-1].step) == ("finished", 24)


def test_a_search_that_began_in_fp32_stays_in_it(cluster, tmp_path, lines):
    """Its first checkpoint is made to look like one of release 0.3.0."""
    config = small_config(tmp_path, lines, train__precision="auto", tune__trials=1)
    for manifest in Path(tune(config).best.last_checkpoint).parent.glob("*/checkpoint.json"):
        stored = json.loads(manifest.read_text())
        stored["config"]["train"]["precision"] = "auto"
        manifest.write_text(json.dumps(stored))
    trials = tune(with_values(config, {"tune.trials": 2})).trials
    found = {Checkpoint.find(trial.last_checkpoint).config.train.precision for trial in trials}
    assert found == {"auto", "fp32"}
