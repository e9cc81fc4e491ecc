"""Decides when a run that has shrunk restarts with more workers."""

import time
from collections.abc import Callable

from raytrain_ocr.orchestration.cluster.ray_internals import free_resources
from raytrain_ocr.orchestration.cluster.resources import Allocation
from raytrain_ocr.training.report import Report

# A node must have had room for this long. It doubles each time, so that a node that comes and goes
# causes few restarts.
SETTLE_SECONDS, LONGEST_SETTLE_SECONDS = 30.0, 960.0
PROCESS_SECONDS = 30.0  # Stopping and starting Ray Train's processes, which no worker can measure.
# The gain assumes that speed grows in proportion to the workers, so it must be well above the cost.
GAIN_OVER_COST = 2


class Growth:
    """Follows a run's reports, and raises `workers` when a restart is worth its cost.

    Args:
        full: The allocation that the run began with. It never gets more workers than that.
        problem: Checks the nodes with these ids, and returns why they cannot train, or None.
    """

    def __init__(self, full: Allocation, problem: Callable[[set[str]], str | None]) -> None:
        self._full, self._problem, self._settle = full, problem, SETTLE_SECONDS
        self.begin(full.workers)

    def begin(self, workers: int) -> None:
        """Call this at each start of the workers."""
        self.workers = self._running = workers
        self._cost = PROCESS_SECONDS
        self._first_log: tuple[int, float] | None = None  # Its step and its time.
        self._free_since: dict[str, float] = {}  # By node id.

    @property
    def is_due(self) -> bool:
        return self.workers > self._running

    def update(self, report: Report) -> tuple[str, ...]:
        """Takes the next report, and returns any notes for the user."""
        if self.workers == self._full.workers or self.is_due or report.status != "running":
            return ()
        now = time.monotonic()
        self._cost += sum(report.seconds.get(phase, 0) for phase in ("start_up", "compiling"))
        if "train/loss" not in report.metrics:
            return ()
        first_step, first_time = self._first_log = self._first_log or (report.step, now)

        free = {id_: node for id_, node in free_resources().items() if self._full.capacity([node])}
        self._free_since = {id_: self._free_since.get(id_, now) for id_ in free}
        free_for = now - min(self._free_since.values(), default=now)
        if not free or free_for < self._settle or report.step <= first_step:
            return ()

        wider = min(self._running + self._full.capacity(list(free.values())), self._full.workers)
        seconds_left = (
            (report.steps - report.step) * (now - first_time) / (report.step - first_step)
        )
        if seconds_left * (1 - self._running / wider) < GAIN_OVER_COST * self._cost:
            return ()

        self._settle, self._free_since = min(2 * self._settle, LONGEST_SETTLE_SECONDS), {}
        # A machine that has rebooted may, for example, not have mounted the storage.
        if problem := self._problem(set(free)):
            return (f"Staying at {self._running} worker(s). {problem}",)
        self.workers = wider
        return (f"Growing from {self._running} to {wider} workers, since a node has room again.",)
