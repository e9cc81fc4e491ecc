"""Detects that a run has diverged. All ranks have the same numbers, and so the same answer."""

import math
from collections import deque
from dataclasses import dataclass, field

RECENT_STEPS = 8
# A loss has exploded at this many times that of a uniform guess. CTC's early plateau is well below
# the uniform loss, and even a poor start of fine-tuning is near it.
EXPLOSION = 4.0
MIN_LOSS_SCALE = 2.0**-10


@dataclass
class Health:
    scales_loss: bool
    _warned: bool = False
    # Each recent step's loss, divided by the uniform loss. It is NaN if the step was not finite.
    _recent: deque[float] = field(default_factory=lambda: deque(maxlen=RECENT_STEPS))

    def record(self, loss: float, uniform_loss: float, skipped: bool) -> None:
        # With fp16, loss scaling overflows now and then by design. That is not a bad step.
        routine_overflow = self.scales_loss and math.isfinite(loss)
        self._recent.append(math.nan if skipped and not routine_overflow else loss / uniform_loss)

    def divergence(self, loss_scale: float, final: bool) -> str | None:
        """Returns why the run has diverged, or None. A few bad steps among good ones are fine."""
        if loss_scale < MIN_LOSS_SCALE:
            return f"the fp16 loss scale collapsed to {loss_scale:.1e}"
        if len(self._recent) < RECENT_STEPS and not final:
            return None
        broken = sum(map(math.isnan, self._recent))
        exploded = [ratio for ratio in self._recent if ratio > EXPLOSION]
        if broken + len(exploded) <= len(self._recent) / 2:
            return None
        if broken > len(exploded):
            return f"{broken} of the last {len(self._recent)} steps had a NaN or infinite value"
        return f"the loss exploded to {max(exploded):.3g} times that of guessing"

    def warnings(self, scores: dict[str, float], share_done: float) -> tuple[str, ...]:
        """Warns once if the model ignores its images. Early in a run, every model does."""
        blind = "loss" in scores and scores["shuffled_loss"] < 1.03 * scores["loss"]
        if not blind or share_done < 0.5 or self._warned:
            return ()
        self._warned = True
        return (
            "The model ignores its images so far: its validation loss is as low with them "
            "shuffled. Train longer, or raise train.batch_size, or model.ctc_weight if it has one.",
        )
