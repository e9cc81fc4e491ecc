"""Times the real loop on the configured data."""

import tempfile
import time
from contextlib import closing
from typing import Any

import torch

from raytrain_ocr.config import Config, with_values
from raytrain_ocr.data.splits import PackedData
from raytrain_ocr.errors import RunError
from raytrain_ocr.location import Location
from raytrain_ocr.training.group import Group
from raytrain_ocr.training.loop import fit

WINDOW_STEPS = 5


def bench(config: Config, data: PackedData, device: torch.device, seconds: float) -> dict[str, Any]:
    """Warms up for a third of `seconds`, then measures for `seconds`. Nothing is stored."""
    never = 10**9
    endless = {"steps": never, "validate_every": never, "checkpoint_minutes": never}
    # Reading results makes the host wait, which only on a GPU costs anything.
    endless["log_every"] = config.train.log_every if device.type == "cuda" else WINDOW_STEPS
    config = with_values(config, {"train": endless})
    with tempfile.TemporaryDirectory() as scratch:
        began = time.perf_counter()
        once = with_values(config, {"train.log_every": 1})
        with closing(fit(once, data, Location.of(scratch), Group(device))) as reports:
            settings = next(reports).settings
            next(reports)
        first_step_seconds = time.perf_counter() - began

        windows: list[dict[str, float]] = []
        warm_up = seconds / 3
        with closing(fit(config, data, Location.of(scratch), Group(device))) as reports:
            next(reports)
            while _total(windows, "seconds") < seconds:
                report = next(reports)
                if report.reason:
                    raise RunError(f"The run diverged while being timed: {report.reason}.")
                if warm_up > 0:
                    warm_up -= report.metrics["train/seconds"]
                else:
                    windows.append(report.metrics)
    waited = sum(window["train/data_wait_share"] * window["train/seconds"] for window in windows)
    return {
        "samples_per_second": _total(windows, "samples") / _total(windows, "seconds"),
        "data_wait_share": waited / _total(windows, "seconds"),
        "peak_memory_bytes": int(windows[-1]["train/peak_memory_bytes"]),
        "first_step_seconds": first_step_seconds,
        **settings,
    }


def _total(windows: list[dict[str, float]], name: str) -> float:
    return sum(window[f"train/{name}"] for window in windows)
