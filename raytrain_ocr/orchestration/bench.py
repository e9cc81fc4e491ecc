"""Benchmarks with the workers that a run would get here. One worker needs no Ray."""

from collections.abc import Callable, Generator
from contextlib import closing
from dataclasses import dataclass, field
from typing import Any

import torch

from raytrain_ocr.config import Config
from raytrain_ocr.data.splits import pack_data
from raytrain_ocr.location import Location
from raytrain_ocr.orchestration.cluster.connection import connected, this_machine
from raytrain_ocr.orchestration.cluster.resources import lay_out
from raytrain_ocr.orchestration.cluster.workers import Job, fit_on_workers
from raytrain_ocr.orchestration.driver import packs_folder, with_absolute_source
from raytrain_ocr.outputs import FileKind, check_file
from raytrain_ocr.training.diagnostics.advice import advise
from raytrain_ocr.training.diagnostics.bench import bench
from raytrain_ocr.training.distributed import DistributedContext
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
        torch.set_num_threads(self.layout.threads)
        figures = bench(
            self.config, self.data, DistributedContext.current(device), self.seconds, self.trace
        )
        yield Measurement(0, 0, status="finished", figures=figures)


def bench_here(config: Config, seconds: float, trace: Location | None) -> dict[str, Any]:
    if trace:
        check_file(trace, TRACE)
    layout, config = lay_out(config.cluster, [this_machine()]), with_absolute_source(config)
    data, scratch = pack_data(config, packs_folder(config)), Location.of(config.storage) / ".bench"
    job = BenchJob(config, data, scratch, layout, seconds=seconds, trace=trace is not None)
    if layout.workers == 1:
        *_, last = job.fit_here(job.only_device)
    else:
        with connected(), closing(fit_on_workers(job)) as reports:
            *_, last = reports
        scratch.delete()
    assert isinstance(last, Measurement)
    if trace:
        trace.write(last.figures.pop("trace"))
    return last.figures | {"advice": advise(last.figures, config)}
