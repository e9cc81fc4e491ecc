"""The progress report that the training loop yields."""

from dataclasses import dataclass, field
from typing import Literal

from raytrain_ocr.runs.checkpoint import Progress

LoopStatus = Literal["running", "finished", "diverged", "stopped"]


@dataclass(frozen=True)
class Report:
    step: int  # The number of steps done.
    steps: int  # The length of the whole run.
    metrics: dict[str, float] = field(default_factory=dict)  # Named `train/...` and `val/...`.
    notes: tuple[str, ...] = ()  # For the user to read.
    settings: dict[str, str] = field(default_factory=dict)  # The value of each `auto`.
    status: LoopStatus = "running"
    reason: str | None = None  # Why the run has diverged, or has finished early.
    saved: Progress | None = None  # It is set once this step's checkpoint has been written.
    # In a trial with a new best checkpoint: its text for each validation image, by fingerprint.
    predictions: dict[int, str] = field(default_factory=dict, repr=False)
    seconds: dict[str, float] = field(default_factory=dict)  # By phase, since the last report.
