"""Runs one search, from the data checks to the summary and the logged winner."""

import logging
from collections.abc import Callable
from dataclasses import replace

from raytrain_ocr.config import Config
from raytrain_ocr.errors import InputError
from raytrain_ocr.files.location import Location
from raytrain_ocr.orchestration.cluster.connection import Connection
from raytrain_ocr.orchestration.driver import (
    Watcher,
    interruptible,
    log_wall_time,
    open_run,
    open_tracker,
    use_cluster,
)
from raytrain_ocr.orchestration.search.controller import Search
from raytrain_ocr.orchestration.search.result import SearchResult, search_result
from raytrain_ocr.orchestration.search.space import Space
from raytrain_ocr.orchestration.search.trials import BEST_CONFIG, stored_trials
from raytrain_ocr.orchestration.search.tuner import run_trials
from raytrain_ocr.orchestration.tracking.destination import with_destination
from raytrain_ocr.orchestration.tracking.recording import Recording
from raytrain_ocr.orchestration.tracking.results import Outcome
from raytrain_ocr.orchestration.train import side_runs
from raytrain_ocr.runs.checkpoint import WINNER
from raytrain_ocr.runs.identity import SEARCH, Resumption, as_yaml, claim
from raytrain_ocr.runtime.timing import CommandClock
from raytrain_ocr.training.plan import Plan

log = logging.getLogger(__name__)


def run_search(
    config: Config,
    connection: Connection,
    clock: CommandClock,
    watch: Watcher,
    on_result: Callable[[SearchResult], None] | None,
) -> SearchResult:
    """The body of `raytrain_ocr.tune`, which documents the arguments."""
    folder, metric = Location.of(config.storage) / config.name / SEARCH, config.train.metric
    if not config.train.init_from:  # With a base, the keys of `model` are not known yet.
        Space(config)  # This finds a mistake in the space before the data is read.
    config = with_destination(config, folder)
    with open_run(config, folder, side_runs(config, connection, clock, watch)) as (plan, _):
        # If the base is searched, each trial takes its network and its optimizer from its own.
        own = ("model", "optim") if "train.init_from" in config.tune.space else ()
        searched = plan.config.model_copy(update={key: getattr(config, key) for key in own})
        trials = stored_trials(folder)
        space = Space(searched)
        if own:  # The plan has resolved the base's name, but the options are as they were written.
            space.own["train.init_from"] = config.train.init_from
        if len(trials) > config.tune.trials:
            raise InputError(
                f"{folder} holds {len(trials)} trials already, and the config asks for "
                f"{config.tune.trials}. Raise tune.trials, or start a search with another name=."
            )
        resolved = plan.config.model_copy(update={"tune": space.config.tune})
        key = claim(folder, resolved, plan.packs.digests(), Resumption(begun=bool(trials)))
        with open_tracker(config, folder) as tracker:
            parent = Recording(tracker.journal, key, folder)
            search = Search(space, plan.packs, trials, parent, watch, clock)
            parent.start(f"{config.name} search", resolved, from_scratch=not trials)
            key = parent.key
            tracker.journal.compare(key, list(config.tune.space), metric)

            if has_trials_left := search.remaining > 0:
                _run(search, plan, connection)
            else:
                log.info(f"{folder} has run its {len(trials)} trials. For more, raise tune.trials.")

            _record_winner(search)
            result = search_result(search, plan.steps)
            if on_result:
                on_result(result)
            # This import is late because it loads matplotlib.
            from raytrain_ocr.orchestration.search.summary import write_summary

            write_summary(search, result)
            tracker.journal.attach(key, result.summary)
            if has_trials_left:
                log_wall_time(tracker, key, len(search.trials), clock)

    # MLflow's ids are known only now that the tracker has closed.
    keys = [search.recording(trial).key for trial in search.ranked()]
    results = [
        replace(early, mlflow_run_id=tracker.run_id(trial_key))
        for early, trial_key in zip(result.trials, keys, strict=True)
    ]
    results[0] = replace(results[0], model_uri=tracker.model_uri(keys[0]) if result.best else None)
    return replace(
        result,
        best=result.best and results[0],
        trials=results,
        mlflow_run_id=tracker.run_id(key),
        seconds=clock.breakdown(),
    )


def _run(search: Search, plan: Plan, connection: Connection) -> None:
    if not (search.trials or search.sampler.first):
        log.info("The grid needs all of tune.trials, so the config's own values are not tried.")
    with (
        use_cluster(connection, plan, search.folder, search.remaining) as allocation,
        interruptible() as interrupted,
    ):
        log.info(
            f"Running {search.remaining} trials, {allocation.concurrency} at a time, each on "
            f"{allocation.workers} worker(s) of {allocation.cpus:g} CPU and "
            f"{allocation.gpus:g} GPU."
        )
        run_trials(search, plan.data, allocation, interrupted)


def _record_winner(search: Search) -> None:
    """Writes `best.yaml`, ends the parent MLflow run, and logs the winner as a model."""
    parent, winner = search.parent, search.winner
    if winner is None:
        parent.end(Outcome("failed", "every trial diverged or failed"))
        return
    best = search.space.config_of(winner.params)
    (parent.run / BEST_CONFIG).write(as_yaml(best, brief=True).encode())
    (parent.run / WINNER).write(winner.name.encode())
    saved = winner.outcome.saved
    tags = {f"best.{key}": value for key, value in winner.params.items()}
    tags |= winner.outcome.checkpoints(parent.run / winner.name) | {"best_trial": winner.title}
    metrics = {f"best/{name}": value for name, value in saved.best_metrics.items()}
    parent.journal.log(parent.key, len(search.trials), metrics, tags)
    parent.end(Outcome("finished"))
    search.recording(winner).publish(winner.outcome)
