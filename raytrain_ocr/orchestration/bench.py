"""Runs `bench` on the workers that a run would get on this machine. One worker needs no Ray."""

from collections.abc import Callable, Generator
from contextlib import closing
from dataclasses import dataclass, field
from typing import Any

import torch

from raytrain_ocr.config import Config
from raytrain_ocr.data.splits import pack_data
from raytrain_ocr.files.location import Location
from raytrain_ocr.files.outputs import FileKind, check_file
from raytrain_ocr.orchestration.cluster.connection import connected
from raytrain_ocr.orchestration.cluster.ray_internals import local_resources
from raytrain_ocr.orchestration.cluster.resources import allocate_run
from raytrain_ocr.orchestration.cluster.workers import Job, fit_on_workers
from raytrain_ocr.orchestration.driver import packs_folder
from raytrain_ocr.runs.caches import using_caches
from raytrain_ocr.training.diagnostics.advice import advise
from raytrain_ocr.training.diagnostics.bench import bench
from raytrain_ocr.training.init_from import with_base
from raytrain_ocr.training.report import Report

TRACE = FileKind("trace", (".json",), lambda content: b'"traceEvents"' in content)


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
        figures = bench(self.config, self.packs, dist, self.seconds, self.trace)
        yield Measurement(0, 0, status="finished", figures=figures)


def bench_here(config: Config, seconds: float, trace: Location | None) -> dict[str, Any]:
    """Returns the measured figures and advice. Writes a profiler trace to `trace`, if given."""
    if trace:
        check_file(trace, TRACE)
    allocation = allocate_run(config, [local_resources()])
    with using_caches(Location.of(config.storage)) as scratch:
        config = with_base(config)
        packs = pack_data(config, packs_folder(config))
        job = BenchJob(config, packs, scratch, allocation, seconds=seconds, trace=trace is not None)
        if allocation.workers == 1:
            *_, last = job.fit_here(job.only_device)
        else:
            with connected(), closing(fit_on_workers(job)) as reports:
                *_, last = reports
    assert isinstance(last, Measurement)
    if trace:
        trace.write(last.figures.pop("trace"))
    return last.figures | {"advice": advise(last.figures, config)}
