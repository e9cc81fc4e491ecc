"""What Ray Tune runs for each trial."""

import os
import time
from contextlib import closing
from dataclasses import replace
from typing import Any

import ray.tune

from raytrain_ocr.errors import InputError, RunError, describe
from raytrain_ocr.location import OUTAGE_SECONDS
from raytrain_ocr.metrics import error_of
from raytrain_ocr.orchestration.cluster.workers import Job, fit_on_workers
from raytrain_ocr.training.material import Examination
from raytrain_ocr.training.report import Report

# Finite, since ASHA never stops a NaN and an inf can disable a rung.
WORST_ERROR = 1e9
RELAY_SECONDS = 2.0


def run_trial(arguments: dict[str, Any], examination: Examination) -> None:
    """One worker trains right here, in a process that the next trial reuses."""
    # Tune fails the next trial if a pruned one takes over 2 s to put its loader and saver away.
    os.environ["TUNE_FUNCTION_THREAD_TIMEOUT_S"] = str(OUTAGE_SECONDS)
    job: Job = replace(arguments["job"], examination=examination)
    reports = job.fit_here(job.only_device) if job.layout.workers == 1 else fit_on_workers(job)
    # ASHA's clock is the share of the run that is done: `training_iteration` restarts on resume.
    score = {"percent": 0.0, "error": WORST_ERROR}
    waiting: list[Report] = []
    relayed_at = time.monotonic()
    try:
        with closing(reports):
            for report in reports:
                waiting.append(report)
                if report.saved and report.saved.best_step and report.status != "diverged":
                    error = error_of(report.saved.best_metrics, job.config.train.metric)
                    score = {"percent": 100 * report.saved.step / report.steps, "error": error}
                # Each `tune.report` waits for Tune's loop, so plain logs go in bundles.
                if report.saved or time.monotonic() - relayed_at > RELAY_SECONDS:
                    ray.tune.report(score | {"reports": waiting})
                    waiting, relayed_at = [], time.monotonic()
    except (InputError, RunError) as error:  # Raised, it would only be tried again.
        ray.tune.report(score | {"reports": waiting, "failure": str(error)})
    except Exception as error:  # Raised on, since CUDA cannot be used again in this process.
        ray.tune.report(score | {"reports": waiting, "exception": describe(error)})
        raise
