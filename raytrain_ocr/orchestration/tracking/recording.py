"""Turns the reports of one run or trial into events in the journal."""

from dataclasses import dataclass
from importlib.metadata import version
from itertools import count

from raytrain_ocr.config import Config, flatten
from raytrain_ocr.data.splits import PackedData
from raytrain_ocr.files.location import Location
from raytrain_ocr.files.uris import redact
from raytrain_ocr.orchestration.tracking.events import PATH_TAGS, MlflowStatus
from raytrain_ocr.orchestration.tracking.journal import Journal
from raytrain_ocr.orchestration.tracking.results import Outcome, RunStatus
from raytrain_ocr.orchestration.version import code_version, git_commit
from raytrain_ocr.runs.checkpoint import Progress, step_folder
from raytrain_ocr.runs.identity import OPERATIONAL, under
from raytrain_ocr.runs.run_ids import ATTEMPT
from raytrain_ocr.training.recent_metrics import stored_metrics
from raytrain_ocr.training.report import Report

_MLFLOW_STATUS: dict[RunStatus, MlflowStatus] = {
    "finished": "FINISHED",
    "pruned": "KILLED",
    "interrupted": "KILLED",
    "diverged": "FAILED",
    "failed": "FAILED",
}


@dataclass(frozen=True)
class Recording:
    """Writes the events of one run or trial.

    A run that starts again from scratch in the same folder is a new attempt. Each attempt has its
    own key and its own MLflow run.

    Attributes:
        journal: The journal of the run or, for a trial, of its search.
        first_key: The key of the first attempt.
        run: The folder of the run or trial.
    """

    journal: Journal
    first_key: str
    run: Location

    @property
    def key(self) -> str:
        """The key of the latest attempt."""
        latest, _ = self._latest_and_next_key()
        return latest

    def start(
        self, name: str, config: Config, parent: str | None = None, from_scratch: bool = False
    ) -> None:
        """Starts or resumes the run.

        Args:
            name: The name to show in MLflow.
            config: Logged as the run's parameters.
            parent: For a trial, the key of its search.
            from_scratch: Whether there is no checkpoint to resume from.
        """
        key, next_key = self._latest_and_next_key()
        if from_scratch and self._is_new_attempt(config):
            # The folder no longer holds the files of the earlier attempt.
            self.journal.log(key, 0, {}, dict.fromkeys(PATH_TAGS, ""))
            key = next_key
        tags = {f"version.{part}": value for part, value in code_version().items()}
        tags |= {"version.ray": version("ray"), "folder": str(self.run)}
        tags |= {"status": "running", "reason": ""}
        if commit := git_commit():
            tags["mlflow.source.git.commit"] = commit
        self.journal.start(key, name, parent, config.public(), tags)

    def log(self, report: Report) -> None:
        """Logs a report's metrics, and its settings, checkpoint and last note as tags."""
        metrics = dict(report.metrics)
        # A trial that resumes at its last step does not validate, and may never have sent scores.
        if report.saved and ("val/samples" in metrics or report.status == "finished"):
            metrics |= {f"best/{name}": value for name, value in report.saved.best_metrics.items()}
        tags = {f"resolved.{name}": value for name, value in report.settings.items()}
        if report.saved and report.saved.step:
            tags["last_checkpoint"] = str(step_folder(self.run, report.saved.step))
        if report.notes:
            tags["latest_note"] = report.notes[-1]
        self.journal.log(self.key, report.step, metrics, tags)

    def after_missed(self, report: Report) -> list[Report]:
        """Returns the report. If the workers resume with it, the `missed` ones come first."""
        if report.saved and report.saved.step and not report.metrics:
            return [*self.missed(report.saved, report.steps), report]
        return [report]

    def missed(self, saved: Progress, steps: int) -> list[Report]:
        """Returns the reports that led to a checkpoint, but never reached the journal."""
        if not (stored := stored_metrics(self.run)):
            return []
        logged = self.journal.curves("train/loss").get(self.key, {})
        return [
            Report(step, steps, metrics, saved=saved if step == saved.step else None)
            for step, metrics in stored.items()
            if step <= saved.step and step not in logged
        ]

    def end(self, outcome: Outcome) -> None:
        """Ends the run, and has its checkpoints uploaded."""
        tags = {name: path for name, path in outcome.checkpoints(self.run).items() if path}
        tags |= {"status": outcome.status, "reason": redact(outcome.reason or "")}
        self.journal.end(self.key, _MLFLOW_STATUS[outcome.status], tags, str(self.run))

    def show_samples(self, outcome: Outcome, data: PackedData) -> None:
        """Has an image of the best checkpoint's predictions uploaded."""
        best = outcome.checkpoints(self.run)["best_checkpoint"]
        if best and outcome.status != "interrupted":  # A user who interrupts does not want to wait.
            # Validation samples are held out only from real data.
            real = [pack for pack in data.train if not pack.is_synthetic]
            train, val = ([str(pack.folder) for pack in packs] for packs in (real, data.val))
            self.journal.show_samples(self.key, best, train, val)

    def publish(self, outcome: Outcome) -> None:
        """Has the best checkpoint logged as an MLflow model."""
        self.journal.publish(self.key, outcome.checkpoints(self.run)["best_checkpoint"])

    def _latest_and_next_key(self) -> tuple[str, str]:
        keys = (f"{self.first_key}{ATTEMPT}{number}" for number in count(2))
        latest = self.first_key
        while (following := next(keys)) in self.journal.starts:
            latest = following
        return latest, following

    def _is_new_attempt(self, config: Config) -> bool:
        """Returns whether the old MLflow run would show scores or parameters of other weights."""
        if self.key not in self.journal.starts:
            return False
        before, now = flatten(self.journal.starts[self.key].config), flatten(config.public())
        changed = (key for key in before.keys() & now.keys() if before[key] != now[key])
        had_weights = self.key in self.journal.with_weights
        return had_weights or not all(under(key, OPERATIONAL) for key in changed)
