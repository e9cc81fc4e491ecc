"""Collects the results of the steps between two logs, and measures their speed."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from statistics import fmean

import torch

from raytrain_ocr.training.health import Health
from raytrain_ocr.training.step import StepResult


class Window:
    """The results stay on the device until `close`, so that the host need not wait for it."""

    def __init__(self) -> None:
        self._began = time.perf_counter()
        self._results: list[StepResult] = []
        self._uniform_losses: list[float] = []
        self._samples = 0
        self._waited = 0.0
        self.step_seconds = 0.0  # After `close`, the mean time of a step without its data wait.

    @contextmanager
    def waiting_for_data(self) -> Iterator[None]:
        began = time.perf_counter()
        yield
        self._waited += time.perf_counter() - began

    def add(self, result: StepResult, samples: int, uniform_loss: float) -> None:
        self._results.append(result)
        self._uniform_losses.append(uniform_loss)
        self._samples += samples

    def close(self, health: Health) -> dict[str, float]:
        """Tells `health` about each step, and returns the training metrics."""
        # This one read waits for all queued work, so the clock is read after it.
        values = torch.stack([value for result in self._results for value in result])
        losses, norms, skips = values.view(-1, len(StepResult._fields)).T.tolist()
        seconds = time.perf_counter() - self._began
        self.step_seconds = (seconds - self._waited) / len(losses)
        for loss, uniform_loss, skipped in zip(losses, self._uniform_losses, skips, strict=True):
            health.record(loss, uniform_loss, bool(skipped))
        # The means leave out skipped steps, unless all were skipped.
        applied = [index for index, skipped in enumerate(skips) if not skipped]
        shown = applied or range(len(losses))
        return {
            "loss": fmean(losses[index] for index in shown),
            "gradient_norm": fmean(norms[index] for index in shown),
            "skipped_steps": len(losses) - len(applied),
            "samples": self._samples,
            "seconds": seconds,
            "samples_per_second": self._samples / seconds,
            "data_wait_share": self._waited / seconds,
        }
