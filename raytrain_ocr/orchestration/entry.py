"""`train` and `tune`. They import PyTorch only after Ray has begun to start, to overlap the two."""

import os
from collections.abc import Callable
from typing import TYPE_CHECKING

from raytrain_ocr.config import Config
from raytrain_ocr.config.schema import SYNTHETIC
from raytrain_ocr.location import Location
from raytrain_ocr.orchestration.cluster.connection import Connection, this_machine
from raytrain_ocr.orchestration.cluster.resources import uses_gpu
from raytrain_ocr.timing import CommandClock

if TYPE_CHECKING:
    from raytrain_ocr.orchestration.driver import Watcher
    from raytrain_ocr.orchestration.search.tune import SearchResult
    from raytrain_ocr.orchestration.tracking.results import RunResult


def train(
    config: Config,
    watch: "Watcher | None" = None,
    *,
    on_result: "Callable[[RunResult], None] | None" = None,
    clock: CommandClock | None = None,
) -> "RunResult":
    """Trains in `<storage>/<name>`, or resumes there. If interrupted, raises KeyboardInterrupt.

    Args:
        watch: Is called with the run's name and each report.
        on_result: Gets the scores and checkpoints as soon as training ends, before MLflow has them.
        clock: Counts from the start of the command, if that was before this call.
    """
    clock = clock or CommandClock()
    with _connection(config, search=False) as connection:
        from raytrain_ocr.orchestration.train import run_training

        return run_training(config, connection, clock, watch, on_result)


def tune(
    config: Config,
    watch: "Watcher | None" = None,
    *,
    on_result: "Callable[[SearchResult], None] | None" = None,
    clock: CommandClock | None = None,
) -> "SearchResult":
    """Searches in `<storage>/<name>/search`, or resumes there. The arguments are `train`'s."""
    clock = clock or CommandClock()
    with _connection(config, search=True) as connection:
        from raytrain_ocr.orchestration.search.tune import run_search

        return run_search(config, connection, clock, watch, on_result)


def _connection(config: Config, search: bool) -> Connection:
    workers, machine = config.cluster.workers, this_machine()
    if workers == "auto":
        workers = int(machine["GPU"]) if uses_gpu(config.cluster, [machine]) and not search else 1
    connection = Connection(for_ray_train=workers > 1)
    sources = (source.path for source in [*config.data.train, *(config.data.val or ())])
    # The message about a mistyped path must not wait for Ray to start and stop.
    mistyped = any(
        path != SYNTHETIC and "://" not in path and not os.path.exists(Location.of(path).uri)
        for path in sources
    )
    if connection.is_private and not mistyped:
        connection.start(None if search else config.cluster)
    return connection
