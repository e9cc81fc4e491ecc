"""The steps since the last log: their results, read from the device in one go, and their speed."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from statistics import fmean

import torch
from torch import Tensor

from raytrain_ocr.training.health import Health


class Window:
    def __init__(self) -> None:
        self._began = time.perf_counter()
        self._results: list[Tensor] = []
        self._uniform_losses: list[float] = []
        self._samples = 0
        self._waited = 0.0
        self.step_seconds = 0.0  # Once closed: the mean of a step, without the wait for data.

    @contextmanager
    def waiting_for_data(self) -> Iterator[None]:
        began = time.perf_counter()
        yield
        self._waited += time.perf_counter() - began

    def add(self, result: Tensor, samples: int, uniform_loss: float) -> None:
        self._results.append(result)
        self._uniform_losses.append(uniform_loss)
        self._samples += samples

    def close(self, health: Health) -> dict[str, float]:
        # Reading waits for all queued work, so the clock is read after it.
        results = torch.stack(self._results).tolist()
        seconds = time.perf_counter() - self._began
        self.step_seconds = (seconds - self._waited) / len(results)
        for (loss, _, skipped), uniform_loss in zip(results, self._uniform_losses, strict=True):
            health.record(loss, uniform_loss, bool(skipped))
        applied = [result for result in results if not result[2]]
        return {
            "loss": fmean(loss for loss, _, _ in applied or results),
            "gradient_norm": fmean(norm for _, norm, _ in applied or results),
            "skipped_steps": len(results) - len(applied),
            "samples": self._samples,
            "seconds": seconds,
            "samples_per_second": self._samples / seconds,
            "data_wait_share": self._waited / seconds,
        }
