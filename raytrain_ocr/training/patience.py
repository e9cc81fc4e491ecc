"""`train.patience`: counts the validations since a run last gained."""

from dataclasses import replace

from raytrain_ocr.config import Config
from raytrain_ocr.runs.checkpoint import Progress
from raytrain_ocr.text.metrics import error_of

LOSS_GAIN = 0.01  # The share by which the loss must fall to count as a gain.


def count_validation(
    progress: Progress, scores: dict[str, float], share_done: float, config: Config
) -> Progress:
    """Returns `progress` after a full validation with these scores.

    A run is compared with its own earlier validations and not with its base, because fine-tuning
    often falls behind the base first. For the same reason, the warm-up does not count.
    """
    if not config.train.patience or share_done <= config.optim.warmup:
        return progress
    now = {"error": error_of(scores, config.train.metric), "loss": scores.get("loss", 0.0)}
    lowest = progress.lowest or now
    # A CTC model predicts only blanks for a while, and only its loss shows that it is learning.
    is_starting = not scores["accuracy"] and now["loss"] < (1 - LOSS_GAIN) * lowest["loss"]
    if progress.lowest and now["error"] >= lowest["error"] and not is_starting:
        return replace(progress, without_gain=progress.without_gain + 1)
    return replace(progress, without_gain=0, lowest={k: min(now[k], lowest[k]) for k in now})


def plateau(progress: Progress, patience: int | None) -> str | None:
    """Returns the reason to end the run, if its patience has run out."""
    if patience and progress.without_gain >= patience:
        return f"no gain in {progress.without_gain} validation(s)"
    return None
