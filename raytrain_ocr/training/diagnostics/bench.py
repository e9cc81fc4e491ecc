"""Times the real loop on the configured data, and then each phase of its step."""

import tempfile
import time
from contextlib import closing
from typing import Any

import torch

from raytrain_ocr.config import Config, with_values
from raytrain_ocr.data.splits import PackedData
from raytrain_ocr.errors import RunError
from raytrain_ocr.files.location import Location
from raytrain_ocr.runtime.timing import Stopwatch
from raytrain_ocr.training.acceleration import compiling
from raytrain_ocr.training.distributed import DistributedContext
from raytrain_ocr.training.hardware import prepare_process
from raytrain_ocr.training.plan import WorkerCache, make_plan
from raytrain_ocr.training.trainer import Trainer, fit

PHASES = ("data", "forward", "backward", "optimizer", "communication")
NEVER = 10**9
WINDOW_STEPS = TRACED_STEPS = 5


def bench(
    config: Config, packs: PackedData, dist: DistributedContext, seconds: float, trace: bool = False
) -> dict[str, Any]:
    """Measures for `seconds`. Warming up and timing the phases each take a third as long."""
    endless: dict[str, object] = {"refine": 0}
    endless |= dict.fromkeys(("steps", "validate_every", "checkpoint_minutes"), NEVER)
    # A log makes the host wait for the device. On a CPU that is free, so logs can be frequent.
    endless["log_every"] = config.train.log_every if dist.on_gpu else WINDOW_STEPS
    endless["compile"] = compiling.in_a_long_run(config.train.compile, dist.device)
    config = with_values(config, {"train": endless})

    began = time.perf_counter()
    prepare_process(dist.device)
    cache = WorkerCache()
    phases = PhasedStep(config, packs, dist, cache)
    phases.run(0)
    first_step_seconds = time.perf_counter() - began
    speed = _speed(config, packs, dist, cache, seconds)
    split = {"phase_seconds": phases.measure(seconds / 3)}
    traced = {"trace": phases.trace()} if trace else {}
    return speed | {"first_step_seconds": first_step_seconds} | split | traced


def _speed(
    config: Config, packs: PackedData, dist: DistributedContext, cache: WorkerCache, seconds: float
) -> dict[str, Any]:
    windows: list[dict[str, float]] = []

    def total(name: str) -> float:
        return sum(window[f"train/{name}"] for window in windows)

    with (
        tempfile.TemporaryDirectory() as scratch,
        closing(
            fit(config, packs, Location.of(scratch), dist, cache=cache, validate_base=False)
        ) as reports,
    ):
        settings, warm_up = next(reports).settings, seconds / 3
        while total("seconds") < seconds:
            report = next(reports)
            if report.reason:
                raise RunError(f"The run diverged while being timed: {report.reason}.")
            settings = settings | report.settings
            # All ranks use the first rank's times, so that they stop together.
            metrics, spent = dist.all_gather((report.metrics, report.seconds))[0]
            if spent.get("compiling"):
                continue
            if warm_up > 0:
                warm_up -= metrics["train/seconds"]
            else:
                windows.append(metrics)
    waited = sum(window["train/data_wait_share"] * window["train/seconds"] for window in windows)
    return {
        "samples_per_second": total("samples") / total("seconds"),
        "data_wait_share": waited / total("seconds"),
        "peak_memory_bytes": int(windows[-1]["train/peak_memory_bytes"]),
        **settings,
    }


class PhasedStep:
    """A worker's step without overlap or CUDA graphs, so that each phase can be timed."""

    def __init__(
        self, config: Config, packs: PackedData, dist: DistributedContext, cache: WorkerCache
    ) -> None:
        self._dist, self._lr = dist, float(config.optim.lr) / NEVER
        plan = make_plan(config, packs, cache=cache)
        # It has no DDP, which would overlap the all-reduce with the backward pass.
        alone = Trainer(plan, DistributedContext(dist.device), None, cache.compiled)
        self._step, self._accelerated = alone.plain_step, alone.fast_step
        self._loader = plan.loader(alone.loader.micro_batch_size, dist)
        self._gradients = torch.nn.utils.parameters_to_vector(
            parameter.detach().contiguous() * 0 for parameter in plan.model.parameters()
        )

    def run(self, number: int) -> dict[str, float]:
        stopwatch = Stopwatch(torch.get_device_module(self._dist.device).synchronize)
        self._step.lap = stopwatch.lap
        self._step(self._loader.batch(number), number, self._lr)
        if self._dist.world_size > 1:
            self._dist.all_reduce(self._gradients)
            stopwatch.lap("communication")
        return stopwatch.seconds

    def measure(self, seconds: float) -> dict[str, float]:
        """Returns the mean seconds of each phase, over steps whose shapes have run once before."""
        self._accelerated.start(self._loader.batch(0))
        began, steps = time.perf_counter(), 0
        while self._dist.all_gather(not steps or time.perf_counter() - began < seconds / 2)[0]:
            self.run(steps)
            steps += 1
        runs = [self.run(number) for number in range(steps)]
        return {phase: sum(run[phase] for run in runs) / steps for phase in PHASES}

    def trace(self) -> bytes:
        """Returns a profile of a few steps in Chrome's trace format, which Perfetto opens."""
        with torch.profiler.profile(record_shapes=True) as profile:
            for number in range(TRACED_STEPS):
                self.run(number)
        with tempfile.NamedTemporaryFile(suffix=".json") as file:
            profile.export_chrome_trace(file.name)
            return Location.of(file.name).read()
