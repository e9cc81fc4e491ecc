"""The search space. It is checked against the config, and sampled with Optuna's TPE."""

import difflib
import json
import math
import operator
import warnings
from collections.abc import Sequence
from functools import reduce
from itertools import product
from typing import Any

import optuna
from optuna.distributions import BaseDistribution, CategoricalDistribution, FloatDistribution
from optuna.distributions import IntDistribution as Integers

from raytrain_ocr.config import Config, Dimension, flatten, with_values
from raytrain_ocr.errors import InputError
from raytrain_ocr.orchestration.identity import under
from raytrain_ocr.plugins.registry import AUGMENTATIONS

Params = dict[str, Any]

# All trials must use the same cluster, storage, metric and teacher.
_SHARED = (
    *("name", "storage", "cluster", "tracking", "tune", "train.metric", "data.unlabelled"),
    *("train.teacher", "train.adapt_teacher", "train.teacher_confidence", "plugins"),
)
RANDOM_TRIALS = 5
BEST_SHARE = 0.25


class Space:
    def __init__(self, config: Config) -> None:
        self.config = config
        self.options: dict[str, list[Any]] = {}
        self._distributions: dict[str, BaseDistribution] = {}
        for key, dimension in config.tune.space.items():
            self._add(key, dimension)
        grids = [key for key, dimension in config.tune.space.items() if dimension.grid]
        points = math.prod(len(self.options[key]) for key in grids)
        if points > config.tune.trials:
            raise InputError(
                f"tune.space has a grid of {points:,} points, but tune.trials is "
                f"{config.tune.trials}. Raise it, or make the grid smaller."
            )
        indices = product(*(range(len(self.options[key])) for key in grids))
        self._grid = [dict(zip(grids, point, strict=True)) for point in indices]
        # A point of a pure grid would give the same result a second time.
        self.trials = points if len(grids) == len(config.tune.space) else config.tune.trials

    def suggest(self, number: int, earlier: Sequence[tuple[Params, float | None]]) -> Params:
        """Returns the values of a new trial.

        Optuna's study is rebuilt each time, so a resumed search proposes the same values.

        Args:
            earlier: The values and the error of each earlier trial. The error is inf if the trial
                has no score, and None while it runs.
        """
        seed = (self.config.seed * 1_000_003 + number) % 2**32
        study, tried = self._study(earlier), [params for params, _ in earlier]
        study.sampler = optuna.samplers.TPESampler(seed=seed, n_startup_trials=RANDOM_TRIALS)
        for _ in range(50):  # With few choices, draw again until the values are new.
            study.enqueue_trial(self._grid[number % len(self._grid)])
            drawn = study.ask(self._distributions).params
            params = {k: self.options[k][v] if k in self.options else v for k, v in drawn.items()}
            if params not in tried:
                break
            study.sampler = optuna.samplers.RandomSampler(seed := seed + 1)
        return params

    def importance(self, ended: Sequence[tuple[Params, float]]) -> dict[str, float]:
        """Returns each key's importance by PED-ANOVA (https://arxiv.org/abs/2304.10255).

        The result is empty if there are too few trials, or if the best are no better than the rest.
        """
        errors = sorted(error for _, error in ended)
        if len(self._distributions) < 2 or len(ended) < RANDOM_TRIALS:
            return {}
        if errors[math.ceil(BEST_SHARE * len(errors)) - 1] == errors[-1]:
            return {}
        # Ranks replace the errors, because Optuna would drop the inf of a diverged trial.
        study = self._study([(params, errors.index(error)) for params, error in ended])
        with warnings.catch_warnings(action="ignore"):
            evaluator = optuna.importance.PedAnovaImportanceEvaluator(target_quantile=BEST_SHARE)
            return optuna.importance.get_param_importances(study, evaluator=evaluator)

    def _study(self, trials: Sequence[tuple[Params, float | None]]) -> optuna.Study:
        optuna.logging.set_verbosity(optuna.logging.ERROR)
        study = optuna.create_study(direction="minimize")
        for params, error in trials:
            state = optuna.trial.TrialState["RUNNING" if error is None else "COMPLETE"]
            drawn = {
                k: self.options[k].index(v) if k in self.options else v for k, v in params.items()
            }
            study.add_trial(
                optuna.trial.create_trial(
                    state=state, value=error, params=drawn, distributions=self._distributions
                )
            )
        return study

    def _add(self, key: str, dimension: Dimension) -> None:
        known = [name for name in flatten(self.config.public()) if not under(name, _SHARED)]
        known += [f"data.augment_strength.{name}" for name in AUGMENTATIONS]
        if under(key, _SHARED):
            raise InputError(f"tune.space: {key} cannot be searched, since all trials share it.")
        if key not in known:
            close = difflib.get_close_matches(key, known, 1, 0)
            raise InputError(f"tune.space: unknown key `{key}`. Did you mean `{close[0]}`?")
        if dimension.options:
            self.options[key] = [self._typed(key, option) for option in dimension.options]
            self._distributions[key] = CategoricalDistribution(range(len(dimension.options)))
            return
        assert dimension.bounds
        low, high = (self._typed(key, bound) for bound in dimension.bounds)
        kind = Integers if isinstance(low, int) else FloatDistribution
        self._distributions[key] = kind(low, high, log=dimension.loguniform is not None)

    def _typed(self, key: str, value: Any) -> Any:
        """Validates the value, and returns it in the type that the config would give it."""
        try:
            values = with_values(self.config, {key: value}).model_dump(mode="json")
            return reduce(operator.getitem, key.split("."), values)
        except InputError as error:
            cause = str(error).removeprefix("The overrides: ")
            raise InputError(f"tune.space gives {key} {json.dumps(value)}, but {cause}") from None
