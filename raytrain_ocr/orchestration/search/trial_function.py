"""The function that Ray Tune runs for each trial."""

import os
import time
from contextlib import closing
from dataclasses import replace
from typing import Any

import ray.tune

from raytrain_ocr.errors import InputError, RunError, describe
from raytrain_ocr.files.location import OUTAGE_SECONDS
from raytrain_ocr.orchestration.cluster.job import Job
from raytrain_ocr.orchestration.cluster.workers import fit_on_workers
from raytrain_ocr.orchestration.search.pruning import NO_SCORE, score_of
from raytrain_ocr.training.plan import WorkerCache
from raytrain_ocr.training.prepared_data import PreparedData
from raytrain_ocr.training.report import Report

RELAY_SECONDS = 2.0


class TrialFunction:
    """Tune reuses a process, and this object in it, for one trial after another."""

    def __init__(self) -> None:
        self._cache = WorkerCache()

    def __call__(self, arguments: dict[str, Any], data: PreparedData) -> None:
        # By default, Tune fails the next trial if a pruned one takes over 2 s to close its threads.
        os.environ["TUNE_FUNCTION_THREAD_TIMEOUT_S"] = str(OUTAGE_SECONDS)
        self._cache.data = self._cache.data or data
        _run(replace(arguments["job"], cache=self._cache))


def _run(job: Job) -> None:
    """Trains, and sends the reports to Tune. A trial with one worker trains in this process."""
    reports = job.fit_here(job.only_device) if job.allocation.workers == 1 else fit_on_workers(job)
    score, relayed_at = NO_SCORE, time.monotonic()
    waiting: list[Report] = []
    try:
        with closing(reports):
            for report in reports:
                waiting.append(report)
                score = score_of(report, job.config.train.metric) or score
                # Each `tune.report` waits for Tune's loop, so ordinary reports go in groups.
                if report.saved or time.monotonic() - relayed_at > RELAY_SECONDS:
                    ray.tune.report(score | {"reports": waiting})
                    waiting, relayed_at = [], time.monotonic()
    except (InputError, RunError) as error:  # If this were raised, Tune would retry the trial.
        ray.tune.report(score | {"reports": waiting, "failure": str(error)})
    except Exception as error:  # It is raised again, since CUDA may be unusable in this process.
        ray.tune.report(score | {"reports": waiting, "exception": describe(error)})
        raise
