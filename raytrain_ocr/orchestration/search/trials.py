"""A search's trials, each stored in its own folder so that the search can always be resumed."""

import json
import math
from dataclasses import asdict, dataclass, field

from raytrain_ocr.errors import NODE_LOST
from raytrain_ocr.files.location import Location
from raytrain_ocr.orchestration.search.space import Params
from raytrain_ocr.orchestration.tracking.results import Outcome, RunResult
from raytrain_ocr.runs.checkpoint import Progress
from raytrain_ocr.text.metrics import error_of

FILE = "trial.json"
PREDICTIONS = "predictions.json"
BEST_CONFIG = "best.yaml"
SUMMARY = "summary.html"


@dataclass
class Trial:
    """The fields are the keys of `trial.json`."""

    number: int
    params: Params
    outcome: Outcome = field(default_factory=Outcome)
    # From the first full validation on: the percentage of steps done, and the lowest error so far.
    curve: list[tuple[float, float]] = field(default_factory=list)

    @property
    def name(self) -> str:
        return f"trial-{self.number:03d}"

    @property
    def title(self) -> str:
        """The name of its MLflow run: its number and its searched values."""
        last = [key.split(".")[-1] for key in self.params]
        values = (
            f"{name if last.count(name) == 1 else key}={short(value)}"
            for name, (key, value) in zip(last, self.params.items(), strict=True)
        )
        return f"{self.number:03d} {' '.join(values)}"[:200]

    @property
    def has_ended(self) -> bool:
        """A failed trial has not ended, because the next command tries it again."""
        return self.outcome.status in ("finished", "pruned", "diverged")

    @property
    def is_undecided(self) -> bool:
        """Whether it says nothing about its values yet. A lost node is not their fault."""
        return self.outcome.status == "running" or (self.outcome.reason or "").endswith(NODE_LOST)

    @property
    def scored(self) -> bool:
        broke = self.outcome.status in ("diverged", "failed")
        return bool(self.outcome.saved.best_metrics) and not broke

    def score(self, metric: str) -> float:
        return self.outcome.saved.best_metrics[metric] if self.scored else math.nan

    def error(self, metric: str) -> float:
        """Returns what trials are ranked by: the lowest validation error, or inf without one."""
        return error_of(self.outcome.saved.best_metrics, metric) if self.scored else math.inf

    def error_at(self, percent: float) -> float | None:
        """Returns its error at its first full validation from there on, if it has come so far."""
        return next((error for reached, error in self.curve if reached >= percent), None)

    def result(self, search: Location) -> RunResult:
        return self.outcome.result(search / self.name, None, name=self.name, params=self.params)

    def store(self, search: Location) -> None:
        (search / self.name / FILE).write(json.dumps(asdict(self), indent=1).encode())


def short(value: object) -> str:
    return f"{value:.3g}" if isinstance(value, float) else str(value)


def read_trial(folder: Location) -> Trial:
    stored = json.loads((folder / FILE).read())
    saved = Progress(**stored["outcome"]["saved"])
    outcome = Outcome(**stored["outcome"] | {"saved": saved})
    return Trial(**stored | {"outcome": outcome})


def stored_trials(search: Location) -> list[Trial]:
    folders = (folder for folder in search.children() if folder.name.startswith("trial-"))
    trials = [read_trial(folder) for folder in folders if (folder / FILE).exists()]
    return sorted(trials, key=lambda trial: trial.number)
