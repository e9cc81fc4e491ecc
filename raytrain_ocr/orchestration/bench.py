"""Runs `bench` on the workers that a run would get on this machine. One worker needs no Ray."""

import os
from collections.abc import Callable, Generator
from contextlib import closing
from dataclasses import dataclass, field
from typing import Any, TypedDict, cast

import torch

from raytrain_ocr.config.loading import ConfigLike, load_config
from raytrain_ocr.data.splits import pack_splits
from raytrain_ocr.errors import InputError
from raytrain_ocr.files.location import Location
from raytrain_ocr.files.outputs import FileKind, check_file
from raytrain_ocr.orchestration.cluster.connection import connected
from raytrain_ocr.orchestration.cluster.job import Job
from raytrain_ocr.orchestration.cluster.ray_internals import local_resources
from raytrain_ocr.orchestration.cluster.resources import allocate_run
from raytrain_ocr.orchestration.cluster.workers import fit_on_workers
from raytrain_ocr.orchestration.driver import packs_folder
from raytrain_ocr.runs.caches import using_caches
from raytrain_ocr.training.base_model import with_base
from raytrain_ocr.training.diagnostics.advice import advise
from raytrain_ocr.training.diagnostics.bench import bench as measure
from raytrain_ocr.training.report import Report

TRACE = FileKind("trace", (".json",), lambda content: b'"traceEvents"' in content)


class Benchmark(TypedDict):
    """What `bench` returns. It also has the value of each `auto`, such as `precision`."""

    samples_per_second: float
    data_wait_share: float
    peak_memory_bytes: int
    first_step_seconds: float
    phase_seconds: dict[str, float]  # Of one step, with its phases run one after another.
    advice: list[str]


@dataclass(frozen=True)
class Measurement(Report):
    figures: dict[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class BenchJob(Job):
    seconds: float = 0
    trace: bool = False

    def fit_here(
        self, device: torch.device, should_stop: Callable[[], bool] = lambda: False
    ) -> Generator[Report]:
        dist = self.enter_worker(device)
        figures = measure(self.config, self.packs, dist, self.seconds, self.trace)
        yield Measurement(0, 0, status="finished", figures=figures)


def bench(
    config: ConfigLike, seconds: float = 15, trace: str | os.PathLike[str] | None = None
) -> Benchmark:
    """Measures the training speed of a config on this machine. No run is stored.

    Args:
        config: As for `train`.
        seconds: How long to measure for.
        trace: A `.json` file to write a profiler trace to, which Perfetto opens.

    Returns:
        The speed, the time of each phase of a step, and advice.
    """
    config = load_config(config)
    if not seconds > 0:
        raise InputError(f"The seconds to measure for must be above 0, not {seconds}.")
    if file := Location.of(trace) if trace else None:
        check_file(file, TRACE)
    allocation = allocate_run(config, [local_resources()])
    with using_caches(Location.of(config.storage)) as scratch:
        config = with_base(config)
        packs = pack_splits(config, packs_folder(config))
        job = BenchJob(config, packs, scratch, allocation, seconds=seconds, trace=bool(file))
        if allocation.workers == 1:
            *_, last = job.fit_here(job.only_device)
        else:
            with connected(), closing(fit_on_workers(job)) as reports:
                *_, last = reports
    assert isinstance(last, Measurement)
    if file:
        file.write(last.figures.pop("trace"))
    return cast(Benchmark, last.figures | {"advice": advise(last.figures, config)})
