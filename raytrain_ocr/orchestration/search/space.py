"""The search space: the values that each searched key may take, checked against the config."""

import difflib
import json
import math
import operator
from functools import reduce
from itertools import product
from typing import Any

from raytrain_ocr.config import Config, Dimension, flatten, with_values
from raytrain_ocr.errors import InputError
from raytrain_ocr.plugins.registry import AUGMENTATIONS
from raytrain_ocr.runs.identity import under

Params = dict[str, Any]

LR = "optim.lr"
_STRENGTHS = "data.augment_strength"
# All trials must use the same cluster, storage, metric and teacher.
_SHARED = (
    *("name", "storage", "cluster", "tracking", "tune", "train.metric", "data.unlabelled"),
    *("train.teacher", "train.adapt_teacher", "train.teacher_confidence", "plugins"),
)
# What `optim.lr: auto` searches with each optimizer. Each range holds the best rate of a short
# sweep with a small model, on synthetic lines from scratch and on early print for fine-tuning.
_FROM_SCRATCH = {"muon": (1e-3, 3e-2), "adamw": (2e-4, 5e-3), "sgd": (3e-3, 0.1)}
_FINE_TUNING = {"muon": (4e-4, 1e-2), "adamw": (3e-4, 5e-3), "sgd": (2e-3, 0.05)}


class Space:
    """
    Attributes:
        config: The config, with a range in place of `optim.lr: auto`.
        own: The config's own value of each searched key. It may lie outside the space.
        options: The listed values of each `choice` and `grid`.
        bounds: The ends of each range.
        grid: Every combination of the `grid` keys. Without such keys, it has one empty point.
    """

    def __init__(self, config: Config) -> None:
        if LR in config.tune.space and config.tune.space[LR].is_auto:
            rates = Dimension(loguniform=_rates(config))
            config = with_values(config, {f"tune.space.{LR}": rates.model_dump()})
        self.config = config
        self.options: dict[str, list[Any]] = {}
        self.bounds: dict[str, tuple[Any, Any]] = {}
        for key, dimension in config.tune.space.items():
            self._add(key, dimension)
        self.own = {key: _value(config, key) for key in config.tune.space}
        if "train.epochs" in self.own and config.train.steps:
            self.own["train.epochs"] = None  # The config's length is in steps.

        grids = [key for key, dimension in config.tune.space.items() if dimension.grid]
        points = math.prod(len(self.options[key]) for key in grids)
        if points > config.tune.trials:
            raise InputError(
                f"tune.space has a grid of {points:,} points, but tune.trials is "
                f"{config.tune.trials}. Raise it, or make the grid smaller."
            )
        values = product(*(self.options[key] for key in grids))
        self.grid = [dict(zip(grids, point, strict=True)) for point in values]

    def config_of(self, params: Params) -> Config:
        return self.config if params == self.own else with_values(self.config, params)

    def holds(self, key: str, value: Any) -> bool:
        if key in self.options:
            return value in self.options[key]
        low, high = self.bounds[key]
        return isinstance(value, int | float) and low <= value <= high

    def _add(self, key: str, dimension: Dimension) -> None:
        known = [name for name in flatten(self.config.public()) if not under(name, _SHARED)]
        known += [f"{_STRENGTHS}.{name}" for name in AUGMENTATIONS]
        if under(key, _SHARED):
            raise InputError(f"tune.space: {key} cannot be searched, since all trials share it.")
        if key not in known:
            close = difflib.get_close_matches(key, known, 1, 0)
            raise InputError(f"tune.space: unknown key `{key}`. Did you mean `{close[0]}`?")
        if dimension.options:
            self.options[key] = [self._typed(key, option) for option in dimension.options]
        elif dimension.bounds:
            low, high = (self._typed(key, bound) for bound in dimension.bounds)
            self.bounds[key] = low, high
        else:
            raise InputError(f"tune.space: only {LR} can be `auto`. Give {key} a range or a list.")

    def _typed(self, key: str, value: Any) -> Any:
        """Validates the value, and returns it in the type that the config would give it."""
        try:
            return _value(with_values(self.config, {key: value}), key)
        except InputError as error:
            cause = str(error).removeprefix("The overrides: ")
            raise InputError(f"tune.space gives {key} {json.dumps(value)}, but {cause}") from None


def _value(config: Config, key: str) -> Any:
    section, _, name = key.rpartition(".")
    if section == _STRENGTHS:  # A built-in one may be `auto`, and a plugin's may be missing.
        strengths = config.data.strength._asdict() | config.data.augment_strength.of_plugins
        return float(strengths.get(name, 0))
    return reduce(operator.getitem, key.split("."), config.model_dump(mode="json"))


def _rates(config: Config) -> tuple[float, float]:
    """Returns the range of learning rates that suits the config's optimizers and its base."""
    table = _FINE_TUNING if config.train.init_from else _FROM_SCRATCH
    searched = config.tune.space.get("optim.name")
    names = (searched and searched.options) or [config.optim.name]
    scale = config.model.LR_SCALE
    rates = [scale * rate for name in names for rate in table.get(str(name), table["muon"])]
    # A rate that the user has chosen says more about their task than the table does.
    if config.optim.lr not in ("auto", config.model.OPTIM.get("lr")):
        rates += [float(config.optim.lr) / 2, float(config.optim.lr) * 2]
    return min(rates), max(rates)
