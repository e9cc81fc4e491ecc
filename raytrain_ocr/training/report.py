"""What the loop tells its caller."""

from dataclasses import dataclass, field
from typing import Literal

from raytrain_ocr.checkpoint import Progress

Status = Literal["running", "finished", "diverged", "stopped"]


@dataclass(frozen=True)
class Report:
    step: int
    steps: int
    metrics: dict[str, float] = field(default_factory=dict)  # Named `train/...` and `val/...`.
    notes: tuple[str, ...] = ()  # For the user to read.
    settings: dict[str, str] = field(default_factory=dict)  # What each `auto` came to.
    status: Status = "running"
    reason: str | None = None
    saved: Progress | None = None  # Of the newest checkpoint, once that is safely stored.
    seconds: dict[str, float] = field(default_factory=dict)  # By phase, since the last report.
