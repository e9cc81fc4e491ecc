"""Runs one training on Ray, from the data checks to the logged model."""

import logging
from collections.abc import Callable
from contextlib import closing
from itertools import chain
from typing import Any

from raytrain_ocr.config import Config
from raytrain_ocr.errors import InputError
from raytrain_ocr.files.location import Location
from raytrain_ocr.orchestration.cluster.connection import Connection
from raytrain_ocr.orchestration.cluster.job import Job
from raytrain_ocr.orchestration.cluster.workers import fit_on_workers
from raytrain_ocr.orchestration.driver import (
    Watcher,
    interruptible,
    log_wall_time,
    open_run,
    open_tracker,
    use_cluster,
)
from raytrain_ocr.orchestration.tracking.destination import with_destination
from raytrain_ocr.orchestration.tracking.recording import Recording
from raytrain_ocr.orchestration.tracking.results import Outcome, RunResult
from raytrain_ocr.runs.checkpoint import Progress
from raytrain_ocr.runs.identity import Resumption, claim
from raytrain_ocr.runs.lease import lease_on
from raytrain_ocr.runtime.timing import CommandClock
from raytrain_ocr.training.patience import plateau
from raytrain_ocr.training.plan import Plan, WorkerCache

log = logging.getLogger(__name__)

# A resumed run accepts a change to these keys only if it has steps left to apply them to.
_FOR_THE_STEPS_LEFT = (
    *("train.precision", "data.augment", "optim.lr", "optim.momentum", "optim.beta2"),
    *("optim.weight_decay", "optim.clip", "optim.schedule", "optim.warmup"),
    *("optim.decay_every", "optim.decay_factor", "data.augment_strength"),
)


def run_training(
    config: Config,
    connection: Connection,
    clock: CommandClock,
    watch: Watcher,
    on_result: Callable[[RunResult], None] | None,
) -> RunResult:
    """The body of `raytrain_ocr.train`, which documents the arguments."""
    folder = Location.of(config.storage) / config.name
    config = with_destination(config, folder)
    with open_run(config, folder, side_runs(config, connection, clock, watch)) as (plan, saved):
        key = claim(folder, plan.config, plan.packs.digests(), _resumption(saved, plan))
        outcome = Outcome(step=saved.step, saved=saved)
        with open_tracker(config, folder) as tracker:
            recording = Recording(tracker.journal, key, folder)
            recording.start(config.name, plan.config, from_scratch=not saved.step)
            key = recording.key

            if has_steps_left := not plan.is_finished(saved):
                with use_cluster(connection, plan, folder) as allocation:
                    cache, lease = WorkerCache(plan.data), lease_on(folder)
                    job = Job(plan.config, plan.packs, folder, allocation, cache, lease=lease)
                    _fit(job, connection.launcher, recording, outcome, clock, watch)
            else:
                for report in recording.missed(saved, plan.steps):
                    recording.log(report)
                outcome.status, limit = "finished", "train.epochs or steps"
                if saved.step < plan.steps:
                    outcome.reason = plateau(saved, plan.config.train.patience)
                    limit = "train.patience"
                log.info(f"{folder} has finished already. For more, raise {limit}.")

            recording.end(outcome)
            recording.show_samples(outcome, plan.packs)
            if outcome.status == "finished":
                recording.publish(outcome)
            if on_result and outcome.status != "interrupted":
                on_result(outcome.result(folder, None, name=config.name))
            if has_steps_left:
                log_wall_time(tracker, key, outcome.step, clock)
    if outcome.status == "interrupted":
        raise KeyboardInterrupt
    run_id = tracker.run_id(key)
    model_uri = tracker.model_uri(key) if outcome.status == "finished" else None
    return outcome.result(
        folder, run_id, name=config.name, model_uri=model_uri, seconds=clock.breakdown()
    )


def side_runs(
    main: Config, connection: Connection, clock: CommandClock, watch: Watcher
) -> Callable[[Config], RunResult]:
    """Returns a function that trains another run, and leaves Ray running for the main one."""

    def train(config: Config) -> RunResult:
        connection.wait()
        # Only the config that the user gave still has the password of the tracking server.
        config = config.model_copy(update={"tracking": main.tracking})
        with Connection() as borrowed:
            return run_training(config, borrowed, clock, watch, None)

    return train


def _resumption(saved: Progress, plan: Plan) -> Resumption:
    """Returns which keys may change, now that the run has come this far."""
    steps = plan.steps
    if steps < saved.step or (steps == saved.step and not saved.best_metrics):
        raise InputError(
            f"This run has trained {saved.step:,} steps already, and the config asks for "
            f"{steps:,}. Raise train.epochs or train.steps, or start a new run with another name=."
        )
    more = () if plan.is_finished(saved) else _FOR_THE_STEPS_LEFT
    return Resumption(
        saved.step > 0, ("train.epochs", "train.steps", "train.patience", "tune", *more)
    )


def _fit(
    job: Job,
    launcher: Any,
    recording: Recording,
    outcome: Outcome,
    clock: CommandClock,
    watch: Watcher,
) -> None:
    """Runs the workers, and passes each report on to the journal, the log and the caller."""
    with (
        interruptible() as interrupted,
        closing(fit_on_workers(job, interrupted.is_set, launcher)) as reports,
    ):
        for report in chain.from_iterable(map(recording.after_missed, reports)):
            clock.add(report.seconds)
            outcome.update(report)
            recording.log(report)
            for note in report.notes:
                log.info(note)
            watch(job.config.name, report)
    if outcome.status == "running":
        outcome.status = "interrupted"
