"""The public `train` and `tune`. They start Ray first, and import PyTorch while it starts."""

import logging
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

from raytrain_ocr.config import Config, with_values
from raytrain_ocr.config.loading import ConfigLike, load_config
from raytrain_ocr.config.schema import SYNTHETIC
from raytrain_ocr.errors import InputError
from raytrain_ocr.files.location import Location
from raytrain_ocr.orchestration.cluster.connection import Connection
from raytrain_ocr.orchestration.cluster.ray_internals import local_resources
from raytrain_ocr.orchestration.cluster.resources import uses_gpu, workers_for_batch
from raytrain_ocr.runtime.timing import CommandClock
from raytrain_ocr.training.display import showing_reports

if TYPE_CHECKING:
    from raytrain_ocr.data.memory import Data
    from raytrain_ocr.orchestration.driver import Watcher
    from raytrain_ocr.orchestration.search.result import SearchResult
    from raytrain_ocr.orchestration.tracking.results import RunResult
    from raytrain_ocr.training.report import Report

log = logging.getLogger(__name__)


def train(
    config: ConfigLike,
    watch: "Watcher | None" = None,
    *,
    train_data: "Data | None" = None,
    val_data: "Data | None" = None,
    on_result: "Callable[[RunResult], None] | None" = None,
    clock: CommandClock | None = None,
) -> "RunResult":
    """Trains a model in `<storage>/<name>`, or resumes the run that is there.

    Args:
        config: The result of `load_config`, or a file or a dict for it.
        watch: Called with the run's name and each progress report.
        train_data: Replaces `data.train`. It is a place, pairs of (image, text), or a pandas, Arrow
            or Hugging Face table. Rows are copied to the storage, and the same rows resume the run.
        val_data: Replaces `data.val` in the same way.
        on_result: Called with the scores and checkpoints as soon as training ends, before MLflow
            has them.
        clock: Measures the wall time. Pass one if the command began before this call.

    Returns:
        The status, the best checkpoint with its scores, and the MLflow ids.

    Raises:
        InputError: The config or the data has a mistake.
        RunError: The run cannot continue, for example because its workers keep failing.
        KeyboardInterrupt: The run was interrupted, and has saved a checkpoint.
    """
    _check_watch(watch)
    clock = clock or CommandClock()
    config = _with_data(load_config(config), train=train_data, val=val_data)
    with _connection(config, search=False) as connection, _showing(config, watch) as show:
        from raytrain_ocr.orchestration.train import run_training

        result = run_training(config, connection, clock, show, on_result)
    _warn_if_base(result)
    return result


def tune(
    config: ConfigLike,
    watch: "Watcher | None" = None,
    *,
    train_data: "Data | None" = None,
    val_data: "Data | None" = None,
    on_result: "Callable[[SearchResult], None] | None" = None,
    clock: CommandClock | None = None,
) -> "SearchResult":
    """Runs a hyperparameter search in `<storage>/<name>/search`, or resumes the one there.

    Args:
        config: As for `train`. Its `tune` section describes the search.
        watch: Called with a trial's name and each of its progress reports.
        train_data: As for `train`, and so are `val_data` and `clock`.
        on_result: Called with the ranking as soon as the last trial ends, before MLflow has it.

    Returns:
        The trials, best first, and the path of the summary page.

    Raises:
        The same errors as `train`.
    """
    _check_watch(watch)
    clock = clock or CommandClock()
    config = _with_data(load_config(config), train=train_data, val=val_data)
    with _connection(config, search=True) as connection, _showing(config, watch) as show:
        from raytrain_ocr.orchestration.search.tune import run_search

        result = run_search(config, connection, clock, show, on_result)
    _warn_if_base(result.best)
    return result


def _check_watch(watch: object) -> None:
    if not (watch is None or callable(watch)):
        raise InputError("The second argument is a function. Give your rows as train_data=rows.")


def _warn_if_base(best: "RunResult | None") -> None:
    if best and best.metrics and best.base_metrics == best.metrics:
        log.warning("The best checkpoint is the base, unchanged: no training has beaten it.")


def _with_data(config: Config, **splits: "Data | None") -> Config:
    """Returns a config that names the given data. Rows go to the storage, which every node sees."""
    for split, data in splits.items():
        if data is not None:
            from raytrain_ocr.data.memory import as_place
            from raytrain_ocr.runs.caches import PACKS

            folder = Location.of(config.storage) / PACKS
            with as_place(data, config.data, f"{split}_data", folder=folder) as place:
                config = with_values(config, {f"data.{split}": place})
    return config


@contextmanager
def _showing(config: Config, watch: "Watcher | None") -> Iterator["Watcher"]:
    def show_and_pass_on(name: str, report: "Report") -> None:
        show(name, report)
        if watch:
            watch(name, report)

    with showing_reports(config) as show:
        yield show_and_pass_on


def _connection(config: Config, search: bool) -> Connection:
    """Returns a connection whose private Ray, if it needs one, is starting already."""
    workers, machine = config.cluster.workers, local_resources()
    if workers == "auto":
        gpus = int(machine["GPU"]) if uses_gpu(config.cluster, [machine]) and not search else 1
        workers = min(gpus, workers_for_batch(config))
    connection = Connection(for_ray_train=workers > 1)
    data = config.data
    sources = (source.path for source in [*data.train, *(data.val or ()), *(data.unlabelled or ())])
    # The message about a mistyped path must not wait for Ray to start and stop.
    mistyped = any(
        path != SYNTHETIC and "://" not in path and not os.path.exists(Location.of(path).uri)
        for path in sources
    )
    if connection.is_private and not mistyped:
        # A launcher that is started early would hold the resources that the teacher needs.
        connection.start(None if search or data.unlabelled else config)
    return connection
