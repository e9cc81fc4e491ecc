"""Runs a search on Ray Tune. `sampler.py` proposes the trials, and `pruning.py` stops them."""

import logging
import math
import threading
import uuid
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import ray.tune

from raytrain_ocr.config import Config
from raytrain_ocr.errors import InputError, RunError
from raytrain_ocr.files.location import Location
from raytrain_ocr.orchestration.cluster.connection import Connection
from raytrain_ocr.orchestration.cluster.node_watch import NodeWatch
from raytrain_ocr.orchestration.cluster.ray_files import ray_storage
from raytrain_ocr.orchestration.cluster.ray_internals import HEAD_NODE
from raytrain_ocr.orchestration.cluster.resources import Allocation
from raytrain_ocr.orchestration.driver import (
    Watcher,
    interruptible,
    log_wall_time,
    open_run,
    open_tracker,
    use_cluster,
)
from raytrain_ocr.orchestration.search.controller import Pruner, Search, TrialListener, TrialSource
from raytrain_ocr.orchestration.search.result import SearchResult, continuation
from raytrain_ocr.orchestration.search.space import Space
from raytrain_ocr.orchestration.search.ties import rival_trials
from raytrain_ocr.orchestration.search.trial_function import TrialFunction
from raytrain_ocr.orchestration.search.trials import BEST_CONFIG, SUMMARY, Trial, stored_trials
from raytrain_ocr.orchestration.tracking.destination import with_destination
from raytrain_ocr.orchestration.tracking.recording import Recording
from raytrain_ocr.orchestration.tracking.results import Outcome
from raytrain_ocr.orchestration.train import side_runs
from raytrain_ocr.runs.checkpoint import WINNER
from raytrain_ocr.runs.identity import SEARCH, Resumption, as_yaml, claim, stored_space
from raytrain_ocr.runs.lease import Lease
from raytrain_ocr.runtime.timing import CommandClock
from raytrain_ocr.training.plan import Plan
from raytrain_ocr.training.prepared_data import PreparedData

log = logging.getLogger(__name__)

# A trial with several workers holds no CPU itself. Otherwise two such trials could each hold a CPU
# that the other's workers need.
_ON_THE_HEAD = {"CPU": 0, HEAD_NODE: 0.001}


def run_search(
    config: Config,
    connection: Connection,
    clock: CommandClock,
    watch: Watcher | None,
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
        space = Space(searched, stored_space(folder) if trials else {})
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

            ranked = search.ranked()
            winner = ranked[0] if math.isfinite(ranked[0].error(metric)) else None
            _record_winner(search, winner)
            results = [trial.result(folder) for trial in ranked]
            best, summary = results[0] if winner else None, str(folder / SUMMARY)
            tied, beaten = rival_trials(folder, ranked, plan.packs, metric) if winner else ([], [])
            command = continuation(search, winner, plan.steps) if winner else None
            result = SearchResult(
                best, results, metric, None, summary, {}, tied, space.own, command, beaten
            )
            if on_result:
                on_result(result)
            # This import is late because it loads matplotlib.
            from raytrain_ocr.orchestration.search.summary import write_summary

            write_summary(search, ranked, result)
            tracker.journal.attach(key, summary)
            if has_trials_left:
                log_wall_time(tracker, key, len(search.trials), clock)

    # MLflow's ids are known only now that the tracker has closed.
    for index, trial in enumerate(ranked):
        trial_key = search.recording(trial).key
        model_uri = tracker.model_uri(trial_key) if trial is winner else None
        results[index] = replace(
            results[index], mlflow_run_id=tracker.run_id(trial_key), model_uri=model_uri
        )
    best = results[0] if winner else None
    return replace(result, best=best, mlflow_run_id=tracker.run_id(key), seconds=clock.breakdown())


def _run(search: Search, plan: Plan, connection: Connection) -> None:
    """Runs the remaining trials. Raises KeyboardInterrupt if a signal has stopped them."""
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
        nodes = NodeWatch(allocation, plan.config.cluster)
        try:
            _tuner(search, plan.data, allocation, interrupted, nodes).fit()
        except ray.tune.TuneError as error:  # Its text is a whole traceback.
            raise RunError(
                f"The search stopped with an error: {str(error).strip().splitlines()[-1]}"
            ) from error
        finally:
            if search.lease:
                search.lease.raise_if_lost()
    for number in list(search.running):
        search.end(number, "interrupted")
    if interrupted.is_set():
        raise KeyboardInterrupt
    nodes.raise_if_given_up()


def _tuner(
    search: Search,
    data: PreparedData,
    allocation: Allocation,
    interrupted: threading.Event,
    nodes: NodeWatch,
) -> ray.tune.Tuner:
    config = search.config
    filesystem, path = ray_storage(search.folder)
    resources = allocation.per_worker if allocation.workers == 1 else _ON_THE_HEAD
    trial = ray.tune.with_parameters(TrialFunction(), data=data)
    return ray.tune.Tuner(
        ray.tune.with_resources(trial, ray.tune.PlacementGroupFactory([resources])),
        tune_config=ray.tune.TuneConfig(
            search_alg=TrialSource(search, allocation),
            scheduler=Pruner(search),
            num_samples=search.remaining,
            max_concurrent_trials=allocation.concurrency,
            reuse_actors=True,
            trial_name_creator=_short_name,
            trial_dirname_creator=_short_name,
        ),
        run_config=ray.tune.RunConfig(
            name=uuid.uuid4().hex[:8],
            storage_path=path,
            storage_filesystem=filesystem,
            failure_config=ray.tune.FailureConfig(config.cluster.max_failures),
            callbacks=[TrialListener(search, nodes)],
            stop=_Interruption(interrupted, search.lease, nodes),
            verbose=0,
        ),
    )


def _short_name(trial: Any) -> str:
    """Tune's own names hold every searched value, and outgrow the limit of a path."""
    return f"trial-{trial.config['number']:03d}"


class _Interruption(ray.tune.Stopper):
    """Stops the whole search after a signal, or if it has lost its lease or all of its nodes."""

    def __init__(self, interrupted: threading.Event, lease: Lease | None, nodes: NodeWatch) -> None:
        self._interrupted, self._lease, self._nodes = interrupted, lease, nodes

    def __call__(self, trial_id: str, result: dict[str, Any]) -> bool:
        return False

    def stop_all(self) -> bool:
        self._nodes.poll()
        taken_over = bool(self._lease and self._lease.lost)
        return self._interrupted.is_set() or taken_over or self._nodes.has_given_up

    def __getstate__(self) -> dict[str, Any]:
        return {}  # Tune pickles it, though we never restore a Tuner.


def _record_winner(search: Search, winner: Trial | None) -> None:
    """Writes `best.yaml`, ends the parent MLflow run, and logs the winner as a model."""
    parent = search.parent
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
