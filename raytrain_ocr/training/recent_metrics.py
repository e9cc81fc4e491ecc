"""The metrics of a run's last logs, which are stored before each checkpoint.

A report reaches the journal some time after it was made. If the driver or the worker is lost in
between, the run resumes beyond the end of its curves, and only this file can fill the gap.
"""

import json
from collections.abc import Iterable

from raytrain_ocr.files.location import Location
from raytrain_ocr.runs.checkpoint import RECORDS
from raytrain_ocr.training.report import Report

KEPT = 1000  # A worker waits for the driver every few seconds, so it is never this many logs ahead.


def store_metrics(run: Location, reports: Iterable[Report]) -> None:
    logs = [(report.step, report.metrics) for report in reports if report.metrics]
    (run / RECORDS).write(json.dumps(logs).encode())


def stored_metrics(run: Location) -> dict[int, dict[str, float]]:
    """Returns the metrics by step. A run can resume without them, so a bad file is no error."""
    try:
        return dict(json.loads((run / RECORDS).read()))
    except (FileNotFoundError, ValueError):
        return {}
