"""Runs a search's trials on Ray Tune, whose searcher, scheduler and callback ask the `Search`."""

import logging
import threading
import uuid
from typing import Any

import ray.tune
from ray.tune.schedulers import FIFOScheduler
from ray.tune.search import Searcher

from raytrain_ocr.errors import NODE_LOST, RunError
from raytrain_ocr.orchestration.cluster.node_watch import NodeWatch
from raytrain_ocr.orchestration.cluster.ray_files import ray_storage
from raytrain_ocr.orchestration.cluster.ray_internals import HEAD_NODE
from raytrain_ocr.orchestration.cluster.resources import Allocation
from raytrain_ocr.orchestration.search.controller import Search
from raytrain_ocr.orchestration.search.pruning import should_prune
from raytrain_ocr.orchestration.search.trial_function import TrialFunction
from raytrain_ocr.runtime.progress import in_notebook
from raytrain_ocr.training.prepared_data import PreparedData

log = logging.getLogger(__name__)

# A trial with several workers holds no CPU itself. Otherwise two such trials could each hold a CPU
# that the other's workers need.
_ON_THE_HEAD = {"CPU": 0, HEAD_NODE: 0.001}


def run_trials(
    search: Search, data: PreparedData, allocation: Allocation, interrupted: threading.Event
) -> None:
    """Runs the remaining trials. Raises KeyboardInterrupt if `interrupted` has stopped them."""
    nodes = NodeWatch(allocation, search.config.cluster)
    filesystem, path = ray_storage(search.folder)
    resources = allocation.per_worker if allocation.workers == 1 else _ON_THE_HEAD
    trial = ray.tune.with_parameters(TrialFunction(), data=data)
    tuner = ray.tune.Tuner(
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
            failure_config=ray.tune.FailureConfig(search.config.cluster.max_failures),
            callbacks=[TrialListener(search, nodes)],
            stop=_Interruption(search, interrupted, nodes),
            verbose=0,
            # Tune's own reporter for notebooks clears the cell, and our warnings with it.
            progress_reporter=ray.tune.CLIReporter() if in_notebook() else None,
        ),
    )
    try:
        tuner.fit()
    except ray.tune.TuneError as error:  # Its text is a whole traceback.
        cause = str(error).strip().splitlines()[-1]
        raise RunError(f"The search stopped with an error: {cause}") from error
    finally:
        if search.lease:
            search.lease.raise_if_lost()
    for number in list(search.running):
        search.end(number, "interrupted")
    if interrupted.is_set():
        raise KeyboardInterrupt
    nodes.raise_if_given_up()


def _short_name(trial: Any) -> str:
    """Tune's own names hold every searched value, and outgrow the limit of a path."""
    return f"trial-{trial.config['number']:03d}"


class _Adapter:
    """Tune pickles its searcher and callbacks. Ours are empty, since we never restore them."""

    search: Search

    def __getstate__(self) -> dict[str, Any]:
        return {}


class TrialSource(_Adapter, Searcher):
    def __init__(self, search: Search, allocation: Allocation) -> None:
        super().__init__("error", "min")
        self.search, self.allocation = search, allocation

    def suggest(self, trial_id: str) -> Any:
        begun = self.search.begin_next(self.allocation)
        return {"number": begun[0], "job": begun[1]} if begun else Searcher.FINISHED

    def on_trial_complete(self, trial_id: str, result: Any = None, error: bool = False) -> None:
        """Does nothing, because TrialListener records the end of a trial."""

    def save(self, checkpoint_path: str) -> None:
        """Does nothing, because each trial's folder holds its state."""


class Pruner(_Adapter, FIFOScheduler):
    def __init__(self, search: Search) -> None:
        super().__init__()
        self.search = search

    def on_trial_result(self, tune_controller: Any, trial: Any, result: dict[str, Any]) -> str:
        """Tune asks before `TrialListener` has added this score to the trial's curve."""
        search, score = self.search, (result["percent"], result["error"])
        ours = search.running.get(trial.config["number"])
        stops = ours and should_prune(ours, score, search.trials, search.space)
        return self.STOP if stops else self.CONTINUE


class TrialListener(_Adapter, ray.tune.Callback):
    def __init__(self, search: Search, nodes: NodeWatch) -> None:
        self.search, self._nodes = search, nodes
        # Tune stores a trial's exception only after it has told us of the failure.
        self._exceptions: dict[int, str | None] = {}
        self._losses: set[tuple[int, int]] = set()  # A trial, and its checkpoint at the time.

    def on_trial_result(
        self, iteration: int, trials: Any, trial: Any, result: dict[str, Any], **info: Any
    ) -> None:
        number = trial.config["number"]
        for report in result.pop("reports"):
            self.search.receive(number, report)
        self._exceptions[number] = result.get("exception")
        if "failure" in result:
            self.search.end(number, "failed", result["failure"])

    def on_trial_complete(self, iteration: int, trials: Any, trial: Any, **info: Any) -> None:
        # A trial that finished or diverged has ended already, so only a pruned one is left.
        self.search.end(trial.config["number"], "pruned", "it trailed the other trials")

    def on_trial_recover(self, iteration: int, trials: Any, trial: Any, **info: Any) -> None:
        number = trial.config["number"]
        cause = self._cause(number)
        # Only a second loss at one checkpoint counts. Then the trial may be killing its nodes.
        if cause == NODE_LOST and (ours := self.search.running.get(number)):
            trial.max_failures += (loss := (number, ours.outcome.saved.step)) not in self._losses
            self._losses.add(loss)
        log.info(f"trial-{number:03d}: Restarting the worker: {cause}")

    def on_trial_error(self, iteration: int, trials: Any, trial: Any, **info: Any) -> None:
        number = trial.config["number"]
        self.search.end(number, "failed", self._cause(number))

    def _cause(self, number: int) -> str:
        if exception := self._exceptions.pop(number, None):
            return exception
        return NODE_LOST if self._nodes.has_just_lost_a_node() else "its process died"


class _Interruption(_Adapter, ray.tune.Stopper):
    """Stops the whole search after a signal, or if it has lost its lease or all of its nodes."""

    def __init__(self, search: Search, interrupted: threading.Event, nodes: NodeWatch) -> None:
        self.search, self._interrupted, self._nodes = search, interrupted, nodes

    def __call__(self, trial_id: str, result: dict[str, Any]) -> bool:
        return False

    def stop_all(self) -> bool:
        self._nodes.poll()
        taken_over = bool(self.search.lease and self.search.lease.lost)
        return self._interrupted.is_set() or taken_over or self._nodes.has_given_up
