"""Prunes trials with ASHA (Li et al., 2018; https://arxiv.org/abs/1810.05934).

A trial reports `percent`, the share of its steps that is done, and `error`, its best validation
error so far. At each rung, ASHA stops it unless it is among the best trials that reached that rung.

The path from a score to a pruned trial:

1. `Validator.validate` updates the best score, and `Saver` yields the report with its checkpoint.
2. `score_of` turns that report into a score, and `trial_function._run` reports it to Tune.
3. The scheduler from `make_pruner` stops the trial.
4. `TrialListener.on_trial_complete` calls `Search.end`, in `controller.py`. That records the status
   `pruned` in `trial.json` and in the journal. MLflow shows the run as KILLED.
"""

from collections.abc import Iterable
from types import SimpleNamespace
from typing import Any

from ray.tune.schedulers import ASHAScheduler

from raytrain_ocr.config.schema import TuneConfig
from raytrain_ocr.metrics import error_of
from raytrain_ocr.orchestration.search.trials import Trial
from raytrain_ocr.training.report import Report

# A trial reports this until its first full validation. The error is finite, because ASHA never
# stops a NaN, and an inf can disable a rung.
NO_SCORE = {"percent": 0.0, "error": 1e9}


def score_of(report: Report, metric: str) -> dict[str, float] | None:
    """Returns what ASHA ranks the trial by, if the report has a validated checkpoint."""
    if not (report.saved and report.saved.best_metrics) or report.status == "diverged":
        return None
    # Tune's own clock, `training_iteration`, would start again from 0 when a trial resumes.
    percent = 100 * report.saved.step / report.steps
    return {"percent": percent, "error": error_of(report.saved.best_metrics, metric)}


def make_pruner(tune: TuneConfig, earlier: Iterable[Trial]) -> ASHAScheduler:
    """Returns a scheduler that also knows the scores of `earlier`, for a search that resumes."""
    pruner = ASHAScheduler(
        time_attr="percent",
        metric="error",
        mode="min",
        max_t=100,
        grace_period=int(tune.rungs()[0]),
        reduction_factor=tune.prune_factor,
        stop_last_trials=False,
    )
    for trial in earlier:
        if trial.has_ended:
            stand_in: Any = SimpleNamespace(trial_id=trial.name)
            pruner.on_trial_add(stand_in, stand_in)
            for percent, error in trial.curve:
                pruner.on_trial_result(stand_in, stand_in, {"percent": percent, "error": error})
    return pruner
