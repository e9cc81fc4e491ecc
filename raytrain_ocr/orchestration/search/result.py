"""The result of a search, and the commands that train its winner further or again."""

import os
import shlex
from dataclasses import dataclass, field

from raytrain_ocr.files.location import Location
from raytrain_ocr.orchestration.search.controller import Search
from raytrain_ocr.orchestration.search.space import Params
from raytrain_ocr.orchestration.search.ties import rival_trials
from raytrain_ocr.orchestration.search.trials import BEST_CONFIG, SUMMARY, Trial
from raytrain_ocr.orchestration.teacher import same_teacher
from raytrain_ocr.orchestration.tracking.results import RunResult
from raytrain_ocr.plugins.importing import findable, imported_plugins
from raytrain_ocr.runs.checkpoint import step_folder

FURTHER = 3  # The winner trains further for so many times the steps of its trial.


@dataclass(frozen=True)
class SearchResult:
    """What `tune` returns.

    Attributes:
        best: The winner, or None if every trial diverged or failed.
        trials: Every trial, best first.
        metric: What they are ranked by.
        mlflow_run_id: The id of the parent run, or None if MLflow could not be reached.
        summary: An HTML file.
        seconds: The wall time by phase.
        tied: The names of the trials that the validation set cannot tell from the winner.
        own_params: The config's own values of the searched keys.
        continue_command: The command that trains the winner further, from its weights.
        beaten: The names of the trials that the validation set shows to be worse than the winner.
    """

    best: RunResult | None
    trials: list[RunResult] = field(repr=False)
    metric: str
    mlflow_run_id: str | None = field(repr=False)
    summary: str
    seconds: dict[str, float] = field(default_factory=dict, compare=False, repr=False)
    tied: list[str] = field(default_factory=list, repr=False)
    own_params: Params = field(default_factory=dict, repr=False)
    continue_command: str | None = field(default=None, repr=False)
    beaten: list[str] = field(default_factory=list, repr=False)

    def notes(self) -> list[str]:
        """Returns sentences on how far the ranking can be trusted."""
        if not self.best:
            return []
        notes, own = [], next((t.name for t in self.trials if t.params == self.own_params), None)
        if self.beaten:
            names = (name + " (the config's own values)" * (name == own) for name in self.beaten)
            notes.append(
                f"{self.best.name} is better than {', '.join(names)}, by more than chance explains."
            )
        if self.tied:
            notes.append(
                f"{self.best.name} leads {', '.join(self.tied)} by less than the "
                f"{self.best.metrics['samples']:,.0f} validation samples can tell."
            )
        if own in (self.best.name, *self.tied):
            notes.append(
                f"No trial is clearly better than {own}, which has the config's own values."
            )
        return notes


def search_result(search: Search, steps: int) -> SearchResult:
    """Returns the result without MLflow's ids. `steps` is the length of the config's own run."""
    folder, ranked, winner = search.folder, search.ranked(), search.winner
    trials = [trial.result(folder) for trial in ranked]
    tied, beaten = rival_trials(folder, ranked, search.packs, search.metric) if winner else ([], [])
    return SearchResult(
        best=trials[0] if winner else None,
        trials=trials,
        metric=search.metric,
        mlflow_run_id=None,
        summary=str(folder / SUMMARY),
        tied=tied,
        own_params=search.space.own,
        continue_command=_continuation(search, winner, steps) if winner else None,
        beaten=beaten,
    )


def _continuation(search: Search, winner: Trial, steps: int) -> str:
    """The new run is named after the trial, so that another winner does not resume it."""
    checkpoint = step_folder(search.folder / winner.name, winner.outcome.saved.best_step or 0)
    steps = max(steps, winner.outcome.step)  # The length may have been searched.
    overrides = {"train.init_from": _shown(checkpoint), "train.steps": FURTHER * steps}
    return _train_command(search, f"{search.config.name[:70]}-{winner.name}", overrides)


def repetition(search: Search, winner: Trial) -> str:
    """The run has a name of its own, because `train` may have used that of the search."""
    return _train_command(search, f"{search.config.name[:64]}-{winner.name}-again", {})


def _train_command(search: Search, name: str, overrides: dict[str, object]) -> str:
    best, overrides = _shown(search.folder / BEST_CONFIG), {"name": name, **overrides}
    if search.config.data.unlabelled:  # By default, a new run would make a teacher of its own.
        overrides |= same_teacher(search.config)
    words = ["raytrain-ocr", "train", best, *(f"{k}={v}" for k, v in overrides.items())]
    others = [plugin for plugin in imported_plugins() if plugin not in search.config.plugins]
    return shlex.join(words + [f"--plugin={findable(plugin)}" for plugin in others])


def _shown(place: Location) -> str:
    return place.uri.removeprefix(os.getcwd() + os.sep)
