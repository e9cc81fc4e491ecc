"""Prunes trials with ASHA (Li et al., 2018; https://arxiv.org/abs/1810.05934).

A trial reports `percent`, the share of its steps that is done, and `error`, its best validation
error so far. At each rung, ASHA stops it unless it is among the best trials that reached that rung.

The path from a score to a pruned trial:

1. `Validator.validate` updates the best score, and `Saver` yields the report with its checkpoint.
2. `score_of` turns that report into a score, and `trial_function._run` reports it to Tune.
3. `Pruner`, in `tuner.py`, stops the trial if `should_prune` says so.
4. `TrialListener.on_trial_complete` calls `Search.end`. That records the status
   `pruned` in `trial.json` and in the journal. MLflow shows the run as KILLED.
"""

import math
from collections.abc import Sequence

import numpy as np

from raytrain_ocr.orchestration.search.space import LR, Space
from raytrain_ocr.orchestration.search.trials import Trial
from raytrain_ocr.text.metrics import error_of
from raytrain_ocr.training.report import Report

NO_SCORE = {"percent": 0.0, "error": 1e9}  # A trial reports this until its first full validation.
LARGEST_ALLOWANCE = 2.0


def score_of(report: Report, metric: str) -> dict[str, float] | None:
    """Returns what ASHA ranks the trial by, if the report has a validated checkpoint."""
    if not (report.saved and report.saved.best_metrics) or report.status == "diverged":
        return None
    # Tune's own clock, `training_iteration`, would start again from 0 when a trial resumes.
    percent = 100 * report.saved.step / report.steps
    return {"percent": percent, "error": error_of(report.saved.best_metrics, metric)}


def should_prune(
    trial: Trial, score: tuple[float, float], trials: Sequence[Trial], space: Space
) -> bool:
    """Returns whether a trial has just passed a rung, and trails the others that have reached it.

    The trial with the config's own values always finishes, so that the winner is no worse.

    Args:
        score: The percentage of its steps and its error. Its curve does not have them yet.
    """
    (percent, error), tune = score, space.config.tune
    before = trial.curve[-1][0] if trial.curve else 0
    rung = max((rung for rung in tune.rungs() if before < rung <= percent < 100), default=None)
    if rung is None or trial.params == space.own:
        return False
    rivals = [
        _with_allowance(theirs, trial, other)
        for other in trials
        if other is not trial and (theirs := other.error_at(rung)) is not None
    ]
    return bool(rivals and error > np.quantile(rivals, 1 / tune.prune_factor))


def _with_allowance(error: float, trial: Trial, rival: Trial) -> float:
    """Returns the error at which `trial` is level with a rival that has this error.

    A higher learning rate trails for most of a run, and gains more when the rate decays. So the
    rival's odds of an error are multiplied by the root of the ratio between the rates.
    """
    ours, theirs = trial.params.get(LR), rival.params.get(LR)
    if not (isinstance(ours, float) and isinstance(theirs, float) and ours > theirs and error < 1):
        return error
    factor = min(math.sqrt(ours / theirs), LARGEST_ALLOWANCE)
    return error * factor / (1 + error * (factor - 1))
