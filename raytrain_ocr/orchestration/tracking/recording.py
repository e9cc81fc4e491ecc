"""Follows one run's or trial's reports into the journal, and sums them up as its result."""

import logging
from dataclasses import dataclass
from importlib.metadata import version
from itertools import count

from raytrain_ocr.checkpoint import step_folder
from raytrain_ocr.config import Config, flatten
from raytrain_ocr.data.splits import PackedData
from raytrain_ocr.location import Location
from raytrain_ocr.orchestration.identity import OPERATIONAL, under
from raytrain_ocr.orchestration.tracking.journal import PATH_TAGS, Journal, MlflowStatus
from raytrain_ocr.orchestration.tracking.results import Outcome, Status
from raytrain_ocr.orchestration.version import code_version, git_commit
from raytrain_ocr.run_ids import ATTEMPT
from raytrain_ocr.training.report import Report
from raytrain_ocr.uris import redact

log = logging.getLogger(__name__)


_IN_MLFLOW: dict[Status, MlflowStatus] = {
    "finished": "FINISHED",
    "pruned": "KILLED",
    "interrupted": "KILLED",
    "diverged": "FAILED",
    "failed": "FAILED",
}


@dataclass(frozen=True)
class Recording:
    journal: Journal
    first_key: str
    run: Location

    @property
    def key(self) -> str:
        """That of the latest attempt. Each attempt is an MLflow run of its own."""
        return self._keys()[0]

    def start(
        self, name: str, config: Config, parent: str | None = None, from_scratch: bool = False
    ) -> None:
        key, unused = self._keys()
        if from_scratch and self._is_another_attempt(config):
            self.journal.log(key, 0, {}, dict.fromkeys(PATH_TAGS, ""))
            key = unused
        tags = {f"version.{part}": value for part, value in code_version().items()}
        tags |= {"version.ray": version("ray"), "folder": str(self.run)}
        tags |= {"status": "running", "reason": ""}
        if commit := git_commit():
            tags["mlflow.source.git.commit"] = commit
        self.journal.start(key, name, parent, config.public(), tags)

    def log(self, report: Report) -> None:
        metrics = dict(report.metrics)
        if report.saved and "val/samples" in metrics:
            metrics |= {f"best/{name}": value for name, value in report.saved.best_metrics.items()}
        tags = {f"resolved.{name}": value for name, value in report.settings.items()}
        if report.saved and report.saved.step:
            tags["last_checkpoint"] = str(step_folder(self.run, report.saved.step))
        if report.notes:
            tags["latest_note"] = report.notes[-1]
        self.journal.log(self.key, report.step, metrics, tags)

    def end(self, outcome: Outcome) -> None:
        tags = {name: path for name, path in outcome.checkpoints(self.run).items() if path}
        tags |= {"status": outcome.status, "reason": redact(outcome.reason or "")}
        self.journal.end(self.key, _IN_MLFLOW[outcome.status], tags, str(self.run))

    def show_samples(self, outcome: Outcome, data: PackedData) -> None:
        best = outcome.checkpoints(self.run)["best_checkpoint"]
        if best and outcome.status != "interrupted":  # Whoever interrupts does not want to wait.
            real = [pack for pack in data.train if not pack.is_synthetic]  # Only these are split.
            train, val = ([str(pack.folder) for pack in packs] for packs in (real, data.val))
            self.journal.show_samples(self.key, best, train, val)

    def publish(self, outcome: Outcome) -> None:
        self.journal.publish(self.key, outcome.checkpoints(self.run)["best_checkpoint"])

    def _keys(self) -> tuple[str, str]:
        """The key of the latest attempt, and the one that the next would get."""
        keys = (f"{self.first_key}{ATTEMPT}{number}" for number in count(2))
        latest = self.first_key
        while (following := next(keys)) in self.journal.starts:
            latest = following
        return latest, following

    def _is_another_attempt(self, config: Config) -> bool:
        """Whether MLflow's run would otherwise show scores or parameters of other weights."""
        if self.key not in self.journal.starts:
            return False
        before, now = flatten(self.journal.starts[self.key]["config"]), flatten(config.public())
        changed = (key for key in before.keys() & now.keys() if before[key] != now[key])
        had_weights = self.key in self.journal.with_weights
        return had_weights or not all(under(key, OPERATIONAL) for key in changed)
