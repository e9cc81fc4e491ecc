"""Jobs on real Ray. Starting workers takes far longer than training, so each job shows much."""

import json
import math
import os
import signal
import time

import psutil
import pytest
import torch
from support import (
    FAMILIES,
    fitting,
    folder_of,
    packed,
    small_config,
    weights_at,
    write_lines,
)
from support.cluster import CUDA_ERROR, EXACT, assert_cluster_becomes_idle

from raytrain_ocr import Reader, RunError
from raytrain_ocr.config import with_values
from raytrain_ocr.orchestration.cluster import workers
from raytrain_ocr.orchestration.cluster.job import Job
from raytrain_ocr.orchestration.cluster.resources import Allocation
from raytrain_ocr.orchestration.cluster.workers import fit_on_workers

pytestmark = pytest.mark.usefixtures("cluster")


def assert_same_weights(one, other, step=8):
    torch.testing.assert_close(weights_at(one, step), weights_at(other, step), rtol=1e-4, atol=1e-5)


def test_workers_and_accumulation_change_nothing(tmp_path, lines):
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


def test_a_worker_restarts_if_it_stalls_fails_or_dies_but_not_if_it_is_slow(
    tmp_path, lines, monkeypatch
):
    monkeypatch.setattr(workers, "STALL_SECONDS", 5)
    faults = ["stall", "error", "death"]
    for fault in faults:
        (tmp_path / fault).touch()

    class Faulty(Job):
        def fit_here(self, device, should_stop):
            fault = next((name for name in faults if (tmp_path / name).exists()), None)
            for _ in range(0 if fault else 14):  # A new call counts as progress.
                (lambda: time.sleep(0.5))()
            for report in super().fit_here(device, should_stop):
                yield report
                if fault and report.step >= 8:
                    (tmp_path / fault).unlink()
                    if fault == "error":
                        raise RuntimeError(CUDA_ERROR)
                    os.kill(os.getpid(), signal.SIGSTOP if fault == "stall" else signal.SIGKILL)

    config = small_config(tmp_path, lines, train={"steps": 40, "validate_every": 4})
    job = Faulty(config, packed(config), folder_of(config), Allocation(1, 1, 0))
    reports = list(fit_on_workers(job))
    causes = [note for report in reports for note in report.notes if "Restarting" in note]
    assert (reports[-1].status, len(causes)) == ("finished", len(faults))
    assert "no progress for 5 s" in causes[0]
    assert "RuntimeError: CUDA error: misaligned address (test_workers.py" in causes[1]
    assert_cluster_becomes_idle()


def test_a_rank_that_cannot_record_a_graph_or_stalls_does_not_hang_its_partner(
    tmp_path, lines, monkeypatch
):
    """Each time, the first rank is left inside an all-reduce, where no message would reach it."""
    monkeypatch.setattr(workers, "STALL_SECONDS", 6)

    class Faulty(Job):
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

        def fit_here(self, device, should_stop):
            for report in super().fit_here(device, should_stop):
                yield report
                if torch.distributed.get_rank() and report.step >= 16:
                    os.kill(os.getpid(), signal.SIGSTOP)

    # The restart without graphs is no failure, and so only the stall ends the run.
    config = small_config(tmp_path, lines, train__steps=40, cluster__max_failures=0)
    job, reports = Faulty(config, packed(config), folder_of(config), Allocation(2, 1, 0)), []
    with pytest.raises(RunError, match=r"failed 1 time\(s\) in a row: .* no progress for 6 s"):
        reports += fit_on_workers(job)
    notes = [note for report in reports for note in report.notes if "CUDA graphs" in note]
    assert len(notes) == 1 and "recording failed (no memory)" in notes[0]
    assert max(report.step for report in reports) >= 16
    assert_cluster_becomes_idle()
