"""The training loop, as a generator. Ray's workers, the benchmark and the tests all iterate it."""

import math
import time
from collections.abc import Callable, Generator
from contextlib import closing, suppress
from dataclasses import replace

import torch

from raytrain_ocr.checkpoint import latest_valid_checkpoint
from raytrain_ocr.config import Config
from raytrain_ocr.data.splits import PackedData
from raytrain_ocr.location import Location
from raytrain_ocr.training.distributed import DistributedContext
from raytrain_ocr.training.hardware import peak_memory_bytes, prepare_process
from raytrain_ocr.training.health import Health
from raytrain_ocr.training.material import Examination
from raytrain_ocr.training.optim import learning_rate
from raytrain_ocr.training.plan import Plan, make_plan
from raytrain_ocr.training.report import Report, Status
from raytrain_ocr.training.saver import Saver, stored_language
from raytrain_ocr.training.setup import Setup, set_up
from raytrain_ocr.training.step import Step
from raytrain_ocr.training.validation import Validator, are_finite
from raytrain_ocr.training.window import Window

VALIDATIONS = 8


def fit(
    config: Config,
    data: PackedData,
    run: Location,
    group: DistributedContext,
    should_stop: Callable[[], bool] = lambda: False,
    examination: Examination | None = None,
    later_trials: float | None = None,
) -> Generator[Report]:
    """Trains in `run`, from its newest checkpoint. The first rank's last report has the outcome.

    Args:
        examination: What the driver has found out about the data, so that it is not done again.
        later_trials: In a search, how many more whole trials this process can expect to run.
    """
    prepare_process(group.device)  # First: threads inherit its settings only as they start.
    resumed, damage = latest_valid_checkpoint(run)
    plan = make_plan(config, data, resumed is not None, examination)
    setup = set_up(config, plan, resumed, group)
    had_ngrams = bool(resumed and stored_language(resumed).ngrams)
    del resumed  # It holds the bytes of its files.
    step, watch = setup.progress.step, setup.watch
    notes = (*(f"Skipping a damaged checkpoint: {fault}" for fault in damage), *setup.take_notes())
    status = _status(finished=step >= plan.steps, stopped=False)
    watch.lap("start_up")
    yield Report(step, plan.steps, {}, notes, setup.settings, status, saved=setup.progress)

    with closing(_train(plan, setup, run, should_stop, later_trials, had_ngrams)) as reports:
        for report in reports:
            watch.lap("saving" if report.saved else "steps")
            yield replace(report, seconds=watch.take())
            # The caller may hold a report with a checkpoint until the search has ranked it.
            watch.lap("saving" if report.saved else "steps")


def _train(
    plan: Plan,
    setup: Setup,
    run: Location,
    should_stop: Callable[[], bool],
    later_trials: float | None,
    had_ngrams: bool,
) -> Generator[Report]:
    step, progress, watch, steps = setup.step, setup.progress, setup.watch, plan.steps
    config, group, fast_paths = step.config, step.group, setup.update.settings
    validate_every, trained_between = config.train.validate_every, None
    if validate_every == "auto":
        validate_every = max(math.ceil(steps / VALIDATIONS), config.train.log_every)
        trained_between = validate_every * config.train.batch_size
    val, trial = (plan.material.val, plan.material.val_rows), later_trials is not None
    saver = Saver(run, progress)
    amend = saver.amend if group.rank == 0 else lambda *_: None
    counted = plan.material.examination.language
    validator = Validator(step, *val, progress, trained_between, trial, counted, had_ngrams, amend)
    # A run is judged at its end, and a trial also wherever it may be pruned.
    judged_at = [100, *(config.tune.rungs() if trial else ())]
    health, saved_at = Health(scales_loss=step.precision == "fp16"), time.monotonic()
    # A GPU's step needs one core, and the others decode. A CPU's step has a use for them all.
    spare_cores = torch.get_num_threads() - 1 if group.device.type == "cuda" else 0
    batches = setup.loader.batches(range(progress.step, steps), spare_cores)

    with closing(batches), closing(saver):
        window = Window()
        for done in range(progress.step + 1, steps + 1):
            with window.waiting_for_data():
                batch = next(batches)
            lr = learning_rate(config.optim, done - 1, steps)
            result = setup.update(batch, done - 1, lr)
            window.add(result, batch.samples, plan.model.uniform_loss(batch.canvas))
            yield from saver.collect()
            validates = done % validate_every == 0 or done == steps
            if done % config.train.log_every and not validates:
                continue

            metrics = _train_metrics(window.close(health), step, lr)
            setup.update.reconsider(window.step_seconds, steps * (1 + (later_trials or 0)) - done)
            changed = dict(setup.update.settings.items() - fast_paths.items())
            report = Report(done, steps, metrics, setup.take_notes(), changed)
            window, fast_paths = Window(), setup.update.settings
            reason = health.verdict(float(step.loss_scale), final=done == steps)
            # Only the first rank's clock and caller count, or the ranks would part ways.
            overdue = time.monotonic() - saved_at > 60 * config.train.checkpoint_minutes
            overdue, stops = group.gather((overdue, should_stop()))[0]
            saves = validates or overdue or stops
            watch.lap("steps")

            validates |= saves and validator.needs_every_checkpoint
            if validates and stops and done < steps and not reason and group.rank == 0:
                # Whoever stops the run may not wait for a validation.
                early = replace(progress, step=done)
                yield from saver.save(step, early, validator.language, Report(done, steps))
            if validates and not reason:
                full = any(100 * progress.step / steps < p <= 100 * done / steps for p in judged_at)
                scores, progress = validator.validate(progress, done, full)
                if are_finite(scores):
                    metrics = metrics | {f"val/{name}": v for name, v in scores.items()}
                    notes = report.notes + validator.take_notes()
                    notes += health.warnings(scores, done / steps)
                    report = replace(report, metrics=metrics, notes=notes)
                else:
                    reason = "the validation loss is NaN or infinite"
                watch.lap("validation")
            if reason:
                progress = validator.settle(progress)
                watch.lap("validation")
                yield from saver.collect(wait=True)
                report = replace(report, notes=report.notes + validator.take_notes())
                yield replace(report, status="diverged", reason=reason, saved=progress)
                return

            report = replace(report, status=_status(done == steps, stops))
            if not saves:
                yield report
                continue
            progress, saved_at = replace(progress, step=done), time.monotonic()
            language = validator.language
            earlier = saver.save(step, progress, language, report) if group.rank == 0 else [report]
            watch.lap("saving")
            yield from earlier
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
