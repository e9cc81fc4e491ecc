"""Chooses each new trial's values: the config's own, two nearby rates, and then Optuna's TPE."""

import math
import warnings
from collections.abc import Sequence
from typing import Any

import optuna
from optuna.distributions import BaseDistribution, CategoricalDistribution, FloatDistribution
from optuna.distributions import IntDistribution as Integers

from raytrain_ocr.orchestration.search.space import LR, Params, Space
from raytrain_ocr.orchestration.search.trials import Trial

# The learning rate matters most, so the trials after the first multiply the own rate by these.
PROBES = (3, 1 / 3)
FEWEST_FOR_IMPORTANCE = 5
BEST_SHARE = 0.25
DRAWS = 500  # If none of these is worth a trial, the search ends.


class Sampler:
    """It keeps no state, so a resumed search proposes the same values as one that never stopped."""

    def __init__(self, space: Space) -> None:
        self._space, self._config = space, space.config
        dimensions = self._config.tune.space
        self._distributions = {key: self._distribution(key) for key in dimensions}
        self._grid_keys = list(space.grid[0])
        # A grid that needs every one of `tune.trials` leaves no room for values outside it.
        has_room = len(space.grid) < self._config.tune.trials or self._is_on_grid(space.own)
        self.first = space.own if has_room else None

    def total(self, trials: Sequence[Trial]) -> int:
        """Returns how many trials the whole search has, if `trials` are its first ones."""
        if len(self._grid_keys) < len(self._distributions):
            return self._config.tune.trials
        # A point of a pure grid would give the same result a second time.
        first = trials[0].params if trials else self.first
        total = len(self._space.grid) + bool(first and not self._is_on_grid(first))
        return min(total, self._config.tune.trials)

    def suggest(self, trials: Sequence[Trial]) -> Params | None:
        """Returns the values of the trial that follows `trials`, or None if none is worth it."""
        if not trials and self.first:
            return self.first
        tried = [trial.params for trial in trials]
        points = [self._point(params) for params in tried]
        point = min(self._space.grid, key=points.count)
        if len(point) == len(self._distributions):
            return point
        metric = self._config.train.metric
        study = self._study(
            [(t.params, None if t.is_undecided else t.error(metric)) for t in trials]
        )
        seed = (self._config.seed * 1_000_003 + len(trials)) % 2**32
        random_trials = max(len(self._distributions), len(PROBES)) + 1
        study.sampler = optuna.samplers.TPESampler(seed=seed, n_startup_trials=random_trials)
        fixed = point | self._probe(len(trials))
        fallback = optuna.samplers.RandomSampler((seed + 1) % 2**32)
        for draw in range(DRAWS):
            study.enqueue_trial(self._encoded(fixed))
            drawn, options = study.ask(self._distributions).params, self._space.options
            params = {
                k: options[k][drawn[k]] if k in options else drawn[k] for k in self._distributions
            }
            if params not in tried and not self._would_diverge(params, trials):
                return params
            study.sampler, fixed = fallback, point
            if draw > DRAWS / 2 and LR in self._space.bounds:  # Perhaps only the lowest is left.
                fixed = point | {LR: self._space.bounds[LR][0]}
        return None

    def importance(self, ended: Sequence[tuple[Params, float]]) -> dict[str, float]:
        """Returns each key's importance by PED-ANOVA (https://arxiv.org/abs/2304.10255).

        The result is empty if there are too few trials, or if the best are no better than the rest.
        """
        ended = [(params, error) for params, error in ended if self._holds(params)]
        errors = sorted(error for _, error in ended)
        if len(self._distributions) < 2 or len(ended) < FEWEST_FOR_IMPORTANCE:
            return {}
        if errors[math.ceil(BEST_SHARE * len(errors)) - 1] == errors[-1]:
            return {}
        # Ranks replace the errors, because Optuna would drop the inf of a diverged trial.
        study = self._study([(params, errors.index(error)) for params, error in ended])
        with warnings.catch_warnings(action="ignore"):
            evaluator = optuna.importance.PedAnovaImportanceEvaluator(target_quantile=BEST_SHARE)
            return optuna.importance.get_param_importances(study, evaluator=evaluator)

    def _probe(self, number: int) -> Params:
        """Returns the learning rate of an early trial, or nothing if it is to be drawn."""
        own = self._space.own.get(LR)
        if LR not in self._space.bounds or not isinstance(own, float):
            return {}
        rates = [own * factor for factor in PROBES if self._space.holds(LR, own * factor)]
        return {LR: rates[number - 1]} if 0 < number <= len(rates) else {}

    def _would_diverge(self, params: Params, trials: Sequence[Trial]) -> bool:
        """Returns whether a trial with the same choices has diverged at a lower rate.

        If an even higher rate has finished, the rate was not the cause. A grid is always run whole.
        """
        if LR not in params or LR in self._grid_keys:
            return False
        choices = self._space.options.keys() - {LR}
        alike = [
            (trial.params[LR], trial.outcome.status)
            for trial in trials
            if trial.params[LR] != "auto" and all(trial.params[k] == params[k] for k in choices)
        ]
        safe = max((lr for lr, status in alike if status == "finished"), default=0)
        return any(safe < lr < params[LR] for lr, status in alike if status == "diverged")

    def _study(self, trials: Sequence[tuple[Params, float | None]]) -> optuna.Study:
        """The error of a trial is inf if it has no score, and None while it runs."""
        optuna.logging.set_verbosity(optuna.logging.ERROR)
        study = optuna.create_study(direction="minimize")
        for params, error in trials:
            if self._holds(params):
                study.add_trial(
                    optuna.trial.create_trial(
                        state=optuna.trial.TrialState["RUNNING" if error is None else "COMPLETE"],
                        value=error,
                        params=self._encoded(params),
                        distributions=self._distributions,
                    )
                )
        return study

    def _distribution(self, key: str) -> BaseDistribution:
        if key in self._space.options:
            return CategoricalDistribution(range(len(self._space.options[key])))
        low, high = self._space.bounds[key]
        kind = Integers if isinstance(low, int) else FloatDistribution
        return kind(low, high, log=self._config.tune.space[key].loguniform is not None)

    def _encoded(self, params: Params) -> dict[str, Any]:
        """Optuna takes only plain values, so it gets the index of a listed one."""
        options = self._space.options
        return {k: options[k].index(v) if k in options else v for k, v in params.items()}

    def _holds(self, params: Params) -> bool:
        return all(self._space.holds(key, value) for key, value in params.items())

    def _point(self, params: Params) -> Params:
        return {key: params[key] for key in self._grid_keys}

    def _is_on_grid(self, params: Params) -> bool:
        return self._point(params) in self._space.grid
