"""The state of a run or trial while it trains, and its result at the end."""

from dataclasses import dataclass, field
from typing import Any, Literal

from raytrain_ocr.errors import InputError
from raytrain_ocr.files.location import Location
from raytrain_ocr.runs.checkpoint import Progress, step_folder
from raytrain_ocr.training.report import Report

RunStatus = Literal["running", "finished", "pruned", "diverged", "failed", "interrupted"]


@dataclass(frozen=True)
class RunResult:
    """The result of a run, or of one trial of a search.

    Attributes:
        status: How it ended.
        step: The last step that it reached.
        best_checkpoint: The folder of the checkpoint with the best validation score, if any.
        last_checkpoint: The folder of the newest checkpoint, if any.
        metrics: The validation metrics of the best checkpoint.
        mlflow_run_id: The id of its MLflow run, or None if MLflow could not be reached.
        reason: Why it diverged, failed, was stopped or finished early.
        name: The name of the run or trial.
        params: For a trial, the values of the searched keys.
        model_uri: The logged MLflow model of a finished run, or of the best trial of a search.
        seconds: The wall time of `train` by phase. It is empty for a trial, since the result of
            the search has the time.
        base_metrics: The validation metrics of `train.init_from`, if it is set.
    """

    status: RunStatus
    step: int
    best_checkpoint: str | None
    last_checkpoint: str | None = field(repr=False)
    metrics: dict[str, float]
    mlflow_run_id: str | None = field(repr=False)
    reason: str | None = None
    name: str = ""
    params: dict[str, Any] = field(default_factory=dict)
    model_uri: str | None = field(default=None, repr=False)
    seconds: dict[str, float] = field(default_factory=dict, compare=False, repr=False)
    base_metrics: dict[str, float] = field(default_factory=dict)

    def __fspath__(self) -> str:
        """Lets the result stand for its best checkpoint, as in `Reader(result)`."""
        if not self.best_checkpoint:
            raise InputError(f"The run {self.name} has no checkpoint. Its status is {self.status}.")
        return self.best_checkpoint


@dataclass
class Outcome:
    """The state of a run so far. It holds no path, so that the run's folder can be moved."""

    status: RunStatus = "running"
    reason: str | None = None
    step: int = 0
    saved: Progress = field(default_factory=Progress)

    def update(self, report: Report) -> None:
        self.step, self.saved = report.step, report.saved or self.saved
        if report.status in ("finished", "diverged"):
            self.status, self.reason = report.status, report.reason

    def checkpoints(self, run: Location) -> dict[str, Any]:
        """Returns the paths `best_checkpoint` and `last_checkpoint`. Each is None until saved."""
        steps = {
            "best_checkpoint": self.saved.best_step,
            "last_checkpoint": self.saved.step or None,
        }
        return {name: None if n is None else str(step_folder(run, n)) for name, n in steps.items()}

    def result(self, run: Location, mlflow_run_id: str | None, **more: Any) -> RunResult:
        """Returns the result of the run in the folder `run`. `more` sets its other fields."""
        return RunResult(
            self.status,
            self.step,
            metrics=self.saved.best_metrics,
            base_metrics=self.saved.base_metrics,
            mlflow_run_id=mlflow_run_id,
            reason=self.reason,
            **self.checkpoints(run),
            **more,
        )
