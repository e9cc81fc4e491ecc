"""A search, on Ray Tune: Optuna proposes, and ASHA prunes."""

import logging
import math
import threading
import uuid
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from types import SimpleNamespace
from typing import Any

import ray.tune
from ray.tune.schedulers import ASHAScheduler

from raytrain_ocr.checkpoint import WINNER
from raytrain_ocr.config import Config, with_values
from raytrain_ocr.errors import InputError, RunError
from raytrain_ocr.location import Location
from raytrain_ocr.orchestration.cluster.connection import Connection
from raytrain_ocr.orchestration.cluster.ray_files import ray_storage
from raytrain_ocr.orchestration.cluster.resources import Layout
from raytrain_ocr.orchestration.driver import (
    Watcher,
    interruptible,
    log_breakdown,
    on_cluster,
    prepared,
    tracked,
)
from raytrain_ocr.orchestration.identity import Resumption, as_yaml, claim
from raytrain_ocr.orchestration.lease import Lease
from raytrain_ocr.orchestration.search.controller import Search, TrialListener, TrialSource
from raytrain_ocr.orchestration.search.space import Space
from raytrain_ocr.orchestration.search.trial_function import run_trial
from raytrain_ocr.orchestration.search.trials import BEST_CONFIG, SUMMARY, Trial, stored_trials
from raytrain_ocr.orchestration.tracking.recording import Recording
from raytrain_ocr.orchestration.tracking.results import Outcome, RunResult
from raytrain_ocr.timing import CommandClock

log = logging.getLogger(__name__)

# A trial that only drives workers must hold no CPU, or two of them can starve both sets.
_ON_THE_HEAD = {"CPU": 0, "node:__internal_head__": 0.001}


@dataclass(frozen=True)
class SearchResult:
    best: RunResult | None  # None if every trial diverged or failed.
    trials: list[RunResult]  # Best first.
    metric: str
    mlflow_run_id: str | None
    summary: str  # An HTML file.
    seconds: dict[str, float] = field(default_factory=dict, compare=False)  # Wall time by phase.


def run_search(
    config: Config,
    connection: Connection,
    clock: CommandClock,
    watch: Watcher | None,
    on_result: Callable[[SearchResult], None] | None,
) -> SearchResult:
    folder, metric = Location.of(config.storage) / config.name / "search", config.train.metric
    Space(config)  # A mistake in it is found before the data is read.
    with prepared(config, folder) as ready:
        space, trials = Space(ready.config), stored_trials(folder)
        if len(trials) > space.trials:
            raise InputError(
                f"{folder} holds {len(trials)} trials already, and the config asks for "
                f"{space.trials}. Raise tune.trials, or start afresh with another name=."
            )
        key = claim(folder, ready.config, ready.data.digests(), Resumption(begun=bool(trials)))
        with tracked(config, folder) as tracker:
            search = Search(
                ready, space, trials, Recording(tracker.journal, key, folder), watch, clock
            )
            search.parent.start(f"{config.name} search", ready.config, from_scratch=not trials)
            key = search.parent.key
            tracker.journal.compare(key, list(config.tune.space), metric)
            if trains := search.remaining:
                _run(search, connection)
            else:
                log.info(f"{folder} has run its {len(trials)} trials. For more, raise tune.trials.")
            ranked = sorted(search.trials, key=lambda trial: trial.error(metric))
            winner = ranked[0] if math.isfinite(ranked[0].error(metric)) else None
            _conclude(search, winner)
            results = [
                trial.outcome.result(
                    folder / trial.name, None, name=trial.name, params=trial.params
                )
                for trial in ranked
            ]
            summary = str(folder / SUMMARY)
            if on_result:
                on_result(
                    SearchResult(results[0] if winner else None, results, metric, None, summary)
                )
            from raytrain_ocr.orchestration.search.summary import (
                write_summary,
            )  # It imports matplotlib.

            write_summary(search, ranked, winner)
            tracker.journal.attach(key, summary)
            if trains:
                log_breakdown(tracker, key, len(search.trials), clock)

    for index, trial in enumerate(ranked):
        own_key = search.recording(trial).key
        model_uri = tracker.model_uri(own_key) if trial is winner else None
        results[index] = replace(
            results[index], mlflow_run_id=tracker.run_id(own_key), model_uri=model_uri
        )
    best = results[0] if winner else None
    return SearchResult(best, results, metric, tracker.run_id(key), summary, clock.breakdown())


def _run(search: Search, connection: Connection) -> None:
    with (
        on_cluster(connection, search.ready, search.parent.run, search.remaining) as layout,
        interruptible() as interrupted,
    ):
        log.info(
            f"Running {search.remaining} trials, {layout.concurrency} at a time, each on "
            f"{layout.workers} worker(s) of {layout.cpus:g} CPU and {layout.gpus:g} GPU."
        )
        try:
            _tuner(search, layout, interrupted).fit()
        except ray.tune.TuneError as error:  # Its text is a whole traceback.
            raise RunError(
                f"The search broke off: {str(error).strip().splitlines()[-1]}"
            ) from error
        finally:
            if search.lease:
                search.lease.raise_if_lost()
    for number in list(search.running):
        search.end(number, "interrupted")
    if interrupted.is_set():
        raise KeyboardInterrupt


def _tuner(search: Search, layout: Layout, interrupted: threading.Event) -> ray.tune.Tuner:
    filesystem, path = ray_storage(search.parent.run)
    resources = layout.per_worker if layout.workers == 1 else _ON_THE_HEAD
    trial = ray.tune.with_parameters(run_trial, examination=search.ready.examination)
    return ray.tune.Tuner(
        ray.tune.with_resources(trial, ray.tune.PlacementGroupFactory([resources])),
        tune_config=ray.tune.TuneConfig(
            search_alg=TrialSource(search, layout),
            scheduler=_pruner(search),
            num_samples=search.remaining,
            max_concurrent_trials=layout.concurrency,
            reuse_actors=True,
            trial_name_creator=_short_name,
            trial_dirname_creator=_short_name,
        ),
        run_config=ray.tune.RunConfig(
            name=uuid.uuid4().hex[:8],
            storage_path=path,
            storage_filesystem=filesystem,
            failure_config=ray.tune.FailureConfig(search.ready.config.cluster.max_failures),
            callbacks=[TrialListener(search)],
            stop=_Interruption(interrupted, search.lease),
            verbose=0,
        ),
    )


def _short_name(trial: Any) -> str:
    """Tune's own names hold every searched value, and outgrow the limit of a path."""
    return f"trial-{trial.config['number']:03d}"


def _pruner(search: Search) -> ASHAScheduler:
    tune = search.ready.config.tune
    first_rung = int(tune.rungs()[0])
    pruner = ASHAScheduler(
        "percent", "error", "min", 100, first_rung, tune.prune_factor, stop_last_trials=False
    )
    for trial in search.trials:  # A resumed search prunes against the trials of before.
        if trial.settled:
            stand_in: Any = SimpleNamespace(trial_id=trial.name)
            pruner.on_trial_add(stand_in, stand_in)
            for percent, error in trial.curve:
                pruner.on_trial_result(stand_in, stand_in, {"percent": percent, "error": error})
    return pruner


class _Interruption(ray.tune.Stopper):
    def __init__(self, interrupted: threading.Event, lease: Lease | None) -> None:
        self._interrupted, self._lease = interrupted, lease

    def __call__(self, trial_id: str, result: dict[str, Any]) -> bool:
        return False

    def stop_all(self) -> bool:
        return self._interrupted.is_set() or bool(self._lease and self._lease.lost)

    def __getstate__(self) -> dict[str, Any]:
        return {}  # Tune pickles it, though we never restore a Tuner.


def _conclude(search: Search, winner: Trial | None) -> None:
    parent = search.parent
    if winner is None:
        parent.end(Outcome("failed", "every trial diverged or failed"))
        return
    best = with_values(search.ready.config, winner.params)
    (parent.run / BEST_CONFIG).write(as_yaml(best, brief=True).encode())
    (parent.run / WINNER).write(winner.name.encode())
    saved = winner.outcome.saved
    tags = {f"best.{key}": value for key, value in winner.params.items()}
    tags |= winner.outcome.checkpoints(parent.run / winner.name) | {"best_trial": winner.title}
    metrics = {f"best/{name}": value for name, value in saved.best_metrics.items()}
    parent.journal.log(parent.key, len(search.trials), metrics, tags)
    parent.end(Outcome("finished"))
    search.recording(winner).publish(winner.outcome)
