"""One run, on Ray."""

import logging
from collections.abc import Callable
from contextlib import closing
from typing import Any

from raytrain_ocr.checkpoint import Progress
from raytrain_ocr.config import Config
from raytrain_ocr.errors import InputError
from raytrain_ocr.location import Location
from raytrain_ocr.orchestration.cluster.connection import Connection
from raytrain_ocr.orchestration.cluster.workers import Job, fit_on_workers
from raytrain_ocr.orchestration.driver import (
    Watcher,
    interruptible,
    log_breakdown,
    on_cluster,
    prepared,
    tracked,
)
from raytrain_ocr.orchestration.identity import Resumption, claim
from raytrain_ocr.orchestration.lease import lease_on
from raytrain_ocr.orchestration.tracking.recording import Recording
from raytrain_ocr.orchestration.tracking.results import Outcome, RunResult
from raytrain_ocr.timing import CommandClock

log = logging.getLogger(__name__)

_FOR_THE_STEPS_LEFT = (
    *("train.precision", "data.augment", "optim.lr", "optim.momentum", "optim.beta2"),
    *("optim.weight_decay", "optim.clip", "optim.schedule", "optim.warmup"),
    *("optim.decay_every", "optim.decay_factor"),
)


def run_training(
    config: Config,
    connection: Connection,
    clock: CommandClock,
    watch: Watcher | None,
    on_result: Callable[[RunResult], None] | None,
) -> RunResult:
    run = Location.of(config.storage) / config.name
    with prepared(config, run) as ready:
        saved = ready.newest.progress if ready.newest else Progress()
        key = claim(run, ready.config, ready.data.digests(), _resumption(saved, ready.steps))
        outcome = Outcome(step=saved.step, saved=saved)
        with tracked(config, run) as tracker:
            recording = Recording(tracker.journal, key, run)
            recording.start(config.name, ready.config, from_scratch=not ready.newest)
            key = recording.key
            if trains := saved.step < ready.steps:
                with on_cluster(connection, ready, run) as layout:
                    job = Job(
                        ready.config,
                        ready.data,
                        run,
                        layout,
                        ready.examination,
                        lease=lease_on(run),
                    )
                    _run(job, connection.launcher, recording, outcome, clock, watch)
            else:
                log.info(f"{run} has finished already. For more, raise train.epochs or steps.")
                outcome.status = "finished"
            recording.end(outcome)
            recording.show_samples(outcome, ready.data)
            if outcome.status == "finished":
                recording.publish(outcome)
            if on_result and outcome.status != "interrupted":
                on_result(outcome.result(run, None, name=config.name))
            if trains:
                log_breakdown(tracker, key, outcome.step, clock)
    if outcome.status == "interrupted":
        raise KeyboardInterrupt
    model_uri = tracker.model_uri(key) if outcome.status == "finished" else None
    return outcome.result(
        run, tracker.run_id(key), name=config.name, model_uri=model_uri, seconds=clock.breakdown()
    )


def _resumption(saved: Progress, steps: int) -> Resumption:
    if steps < saved.step or (steps == saved.step and not saved.best_step):
        raise InputError(
            f"This run has trained {saved.step:,} steps already, and the config asks for "
            f"{steps:,}. Raise train.epochs or train.steps, or start afresh with another name=."
        )
    more = _FOR_THE_STEPS_LEFT if steps > saved.step else ()
    return Resumption(saved.step > 0, ("train.epochs", "train.steps", "tune", *more))


def _run(
    job: Job,
    launcher: Any,
    recording: Recording,
    outcome: Outcome,
    clock: CommandClock,
    watch: Watcher | None,
) -> None:
    with (
        interruptible() as interrupted,
        closing(fit_on_workers(job, interrupted.is_set, launcher)) as reports,
    ):
        for report in reports:
            clock.add(report.seconds)
            outcome.update(report)
            recording.log(report)
            for note in report.notes:
                log.info(note)
            if watch:
                watch(job.config.name, report)
    if outcome.status == "running":
        outcome.status = "interrupted"
