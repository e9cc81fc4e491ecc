"""The training loop, as a generator. Ray's workers, the benchmark and the tests all iterate it."""

import math
import time
from collections.abc import Callable, Generator
from contextlib import closing, suppress
from dataclasses import replace

import torch

from raytrain_ocr.checkpoint import Progress, newest_whole
from raytrain_ocr.config import Config
from raytrain_ocr.data.splits import PackedData
from raytrain_ocr.inference.evaluate import evaluate
from raytrain_ocr.location import Location
from raytrain_ocr.metrics import Tally, error_of
from raytrain_ocr.training.group import Group
from raytrain_ocr.training.hardware import peak_memory_bytes
from raytrain_ocr.training.health import Health
from raytrain_ocr.training.optim import learning_rate
from raytrain_ocr.training.plan import Plan, make_plan
from raytrain_ocr.training.report import Report, Status
from raytrain_ocr.training.saver import Saver
from raytrain_ocr.training.setup import set_up
from raytrain_ocr.training.step import Step
from raytrain_ocr.training.window import Window

VALIDATIONS = 8


def fit(
    config: Config,
    data: PackedData,
    run: Location,
    group: Group,
    should_stop: Callable[[], bool] = lambda: False,
) -> Generator[Report]:
    """Trains in `run`, from its newest checkpoint. The first rank's last report has the outcome."""
    resumed, damage = newest_whole(run)
    plan = make_plan(config, data, resuming=resumed is not None)
    setup = set_up(config, plan, resumed, group)
    step, progress, steps = setup.step, setup.progress, plan.steps
    notes = (*(f"Skipping a damaged checkpoint: {fault}" for fault in damage), *setup.take_notes())
    status = _status(finished=progress.step >= steps, stopped=False)
    yield Report(progress.step, steps, {}, notes, setup.settings, status, saved=progress)

    validate_every = config.train.validate_every
    if validate_every == "auto":
        validate_every = max(math.ceil(steps / VALIDATIONS), config.train.log_every)
    health, saved_at = Health(scales_loss=step.precision == "fp16"), time.monotonic()
    batches = setup.loader.batches(range(progress.step, steps))
    with closing(batches), closing(Saver(run, progress)) as saver:
        window = Window()
        for done in range(progress.step + 1, steps + 1):
            with window.waiting_for_data():
                batch = next(batches)
            lr = learning_rate(config.optim, done - 1, steps)
            plan.model.refining = done > steps * (1 - config.train.refine)
            result = setup.update(batch, done - 1, lr)
            window.add(result, batch.samples, plan.model.chance_loss(batch.canvas))
            yield from saver.collect()
            validates = done % validate_every == 0 or done == steps
            if done % config.train.log_every and not validates:
                continue

            metrics = _train_metrics(window.close(health), step, lr)
            report = Report(done, steps, metrics, setup.take_notes())
            window = Window()
            reason = health.verdict(float(step.loss_scale), final=done == steps)
            if validates and not reason:
                scores = _validate(plan, step)
                if math.isfinite(scores.get("loss", 0)):
                    progress = _ranked(progress, done, scores, config.train.metric)
                    metrics = metrics | {f"val/{name}": v for name, v in scores.items()}
                    notes = report.notes + health.warnings(scores, done / steps)
                    report = replace(report, metrics=metrics, notes=notes)
                else:
                    reason = "the validation loss is NaN or infinite"
            if reason:
                yield from saver.collect(wait=True)
                yield replace(report, status="diverged", reason=reason, saved=progress)
                return

            # Only the first rank's clock and caller count, or the ranks would part ways.
            overdue = time.monotonic() - saved_at > 60 * config.train.checkpoint_minutes
            overdue, stops = group.gather((overdue, should_stop()))[0]
            report = replace(report, status=_status(done == steps, stops))
            if not (validates or overdue or stops):
                yield report
                continue
            progress, saved_at = replace(progress, step=done), time.monotonic()
            yield from saver.save(step, progress, report) if group.rank == 0 else [report]
            if stops:
                break
            window = Window()  # Speed is that of training; validation is not part of it.
        yield from saver.collect(wait=True)


def _status(finished: bool, stopped: bool) -> Status:
    return "finished" if finished else "stopped" if stopped else "running"


def _train_metrics(measured: dict[str, float], step: Step, lr: float) -> dict[str, float]:
    measured |= {"lr": lr, "peak_memory_bytes": peak_memory_bytes(step.group.device)}
    if step.group.device.type == "cuda":
        with suppress(Exception):  # NVIDIA's library may be absent, or not answer for a MIG slice.
            measured["gpu_utilization"] = torch.cuda.utilization(step.group.device) / 100
    if step.precision == "fp16":
        measured["loss_scale"] = float(step.loss_scale)
    return {f"train/{name}": value for name, value in measured.items()}


def _validate(plan: Plan, step: Step) -> dict[str, float]:
    """In fp32 and uncompiled, so that the scores are the ones that `eval` gives."""
    group, tally = step.group, Tally()
    group.copy_from_first(step.statistics)  # The first rank's are the ones that are saved.
    with step.average.applied(), torch.compiler.set_stance("force_eager"):
        group.copy_from_first(step.statistics)  # And their average.
        share = evaluate(
            plan.model, plan.material.val, plan.material.val_rows, group.rank, group.size
        )
    for counts in group.gather(share.counts):
        tally.add(**counts)
    return tally.rates()


def _ranked(progress: Progress, step: int, scores: dict[str, float], metric: str) -> Progress:
    if progress.best_step and error_of(progress.best_metrics, metric) < error_of(scores, metric):
        return progress
    return replace(progress, best_step=step, best_metrics=scores)
