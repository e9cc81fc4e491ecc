"""The steps that `train` and `tune` share, before and after the workers run."""

import logging
import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from types import FrameType

from raytrain_ocr.config import Config, with_values
from raytrain_ocr.config.registry import require_plugin
from raytrain_ocr.data.splits import pack_splits
from raytrain_ocr.data.storage.packing import Pack, cached_pack, delete_pack, outdated_packs
from raytrain_ocr.errors import InputError
from raytrain_ocr.files.location import Location
from raytrain_ocr.files.uris import check_tracking_uri, redact
from raytrain_ocr.networks.opening import locate_pretrained
from raytrain_ocr.orchestration.cluster.connection import Connection, node_resources
from raytrain_ocr.orchestration.cluster.preflight import check_nodes, manifests
from raytrain_ocr.orchestration.cluster.resources import (
    Allocation,
    allocate,
    allocate_run,
    can_share_gpu,
)
from raytrain_ocr.orchestration.teacher import taught_pack
from raytrain_ocr.orchestration.tracking.destination import ARTIFACTS, DATABASE
from raytrain_ocr.orchestration.tracking.results import RunResult
from raytrain_ocr.orchestration.tracking.tracker import Tracker
from raytrain_ocr.runs.caches import PACKS, begin_use, record_use
from raytrain_ocr.runs.checkpoint import MANIFEST, Checkpoint, Progress, latest_valid_checkpoint
from raytrain_ocr.runs.identity import (
    FILE,
    SEARCH,
    check_folder,
    possible_runs,
    stored_model,
    with_split_of,
)
from raytrain_ocr.runs.lock import is_in_use, locked
from raytrain_ocr.runtime.timing import CommandClock
from raytrain_ocr.training.base_model import inherit_model, with_base
from raytrain_ocr.training.plan import Plan, make_plan
from raytrain_ocr.training.report import Report

log = logging.getLogger(__name__)

# A callback that gets the name of a run or trial, and each of its reports.
Watcher = Callable[[str, Report], None]


@contextmanager
def open_run(
    config: Config, folder: Location, train: Callable[[Config], RunResult]
) -> Iterator[tuple[Plan, Progress]]:
    """Locks the folder, and packs and checks the data, so that mistakes show before training.

    Args:
        train: Trains another run on the same cluster. The teacher of `data.unlabelled` needs it.

    Yields:
        The plan, and the progress of the folder's newest checkpoint.
    """
    _check_destination(config, folder)
    # Ray stores the config that it sends to trials, and they do not need the password.
    uri = config.tracking.uri
    config = with_values(config, {"tracking.uri": uri and redact(uri)})
    cache = packs_folder(config)
    with locked(folder):
        begin_use(folder, Location.of(config.storage))
        config = with_split_of(folder, config)
        # The workers verify it, but a fine-tuning's split is read from it before they start.
        has_split = bool(config.train.init_from) and not config.data.val
        newest, _ = latest_valid_checkpoint(folder, verify=has_split)
        require_plugin((newest.config if newest else config).model)
        if newest and newest.config.train.init_from and config.train.init_from:
            config = _with_base_of(newest, folder, config)
        else:
            config = with_base(config)

        unlabelled, taught = [], None
        if config.data.unlabelled:
            # The user's own data is checked first, because a teacher takes minutes.
            own = with_values(config, {"data.synthetic_share": 0})
            labelled = make_plan(own, pack_splits(own, cache, newest), newest).packs
            unlabelled = [
                cached_pack(s, config.data, cache, unlabelled=True) for s in config.data.unlabelled
            ]
            begun = newest is not None or (folder.name == SEARCH and (folder / FILE).exists())
            taught = taught_pack(config, labelled, unlabelled, folder, begun, train)
        packs = pack_splits(config, cache, newest, taught)
        plan = make_plan(config, packs, newest)
        for note in plan.notes:
            log.info(note)
        # The old packs go only now that the new ones are known to be usable.
        _remove_outdated_packs(config, packs.train + packs.val + unlabelled, folder)
        if newest and plan.is_finished(newest.progress):
            newest, _ = latest_valid_checkpoint(folder)  # No worker will start to verify it.
        yield plan, newest.progress if newest else Progress()


def _with_base_of(newest: Checkpoint, folder: Location, config: Config) -> Config:
    """Completes the config of a run that resumes. Its base is not opened, and may be gone."""
    began_from = newest.config.train.init_from
    pretrained = locate_pretrained(config.train.init_from or "")
    if pretrained and str(pretrained) != began_from:
        raise InputError(
            f"{folder} began from {began_from}, and cannot carry on from {pretrained}. Put that "
            "back to resume, or start a new run with another name=."
        )
    log.info("This run has weights of its own by now, so train.init_from is not read.")
    config = with_values(config, {"train.init_from": began_from})
    return inherit_model(config, newest.config.model.model_dump() | stored_model(folder))


def _check_destination(config: Config, folder: Location) -> None:
    check_tracking_uri(config.tracking.uri)
    if "/runtime_resources/working_dir_files/" in str(folder):
        raise InputError(
            "In a Ray job, the working directory is deleted when the job ends, and the run would "
            "go with it. Set storage to an absolute path or to s3://."
        )
    if config.name.startswith((DATABASE, ARTIFACTS)):
        raise InputError(f"MLflow needs the name {config.name} in the storage. Give another name=.")
    for written_to in dict.fromkeys([Location.of(config.storage) / config.name, folder]):
        check_folder(written_to)


def packs_folder(config: Config) -> Location:
    return Location.of(config.storage) / PACKS


def _remove_outdated_packs(config: Config, packs: list[Pack], folder: Location) -> None:
    """Removes nothing while another run in the storage is active, since it may be using them."""
    if not (outdated := outdated_packs(packs_folder(config), packs)):
        return
    runs = possible_runs(Location.of(config.storage))
    if not any(is_in_use(other) for other in runs if other != folder):
        for pack in outdated:
            delete_pack(pack)


@contextmanager
def open_tracker(config: Config, folder: Location) -> Iterator[Tracker]:
    """Yields the MLflow writer. However the block ends, no MLflow run is left open."""
    tracker = Tracker(config, folder)
    try:
        yield tracker
    except KeyboardInterrupt:
        tracker.journal.end_all("KILLED", {"status": "interrupted"})
        raise
    except BaseException as error:
        tracker.journal.end_all("FAILED", {"status": "failed", "reason": redact(str(error))})
        raise
    finally:
        tracker.close()


def log_wall_time(tracker: Tracker, key: str, step: int, clock: CommandClock) -> None:
    """Logs the command's seconds by phase. It waits for MLflow first, so that the wait counts."""
    tracker.flush()
    tracker.journal.log(key, step, {f"time/{k}": v for k, v in clock.breakdown().items()}, {})


@contextmanager
def use_cluster(
    connection: Connection, plan: Plan, folder: Location, trials: int | None = None
) -> Iterator[Allocation]:
    """Waits for Ray and checks its nodes. Yields the resources of a run, or of each trial."""
    config = plan.config
    needed = manifests(plan.packs)
    if plan.base:
        needed.append(plan.base.folder / MANIFEST)
    # A trial that changes more than the optimizer may pack other data, or open another base.
    complete = trials is None or all(key.startswith("optim.") for key in config.tune.space)
    record_use(folder, [file.parent for file in needed], complete)
    connection.wait()
    nodes, small = node_resources(), can_share_gpu(config, plan.parameters)
    if trials:
        allocation = allocate(config.cluster, nodes, trials, config.tune.concurrency, small)
    else:
        allocation = allocate_run(config, nodes)
        if allocation.workers < (could := allocate(config.cluster, nodes).workers):
            log.info(
                f"Using {allocation.workers} of {could} GPUs, since more would not speed up a "
                f"batch of {config.train.batch_size}. A larger train.batch_size or `tune` uses "
                "them, and cluster.workers sets their number."
            )
    check_nodes(folder, needed, on_gpu=allocation.gpus > 0)
    yield allocation
    connection.release()
    with suppress(OSError):
        (folder / "ray").delete()  # These are Ray's own files, and a run resumes without them.


@contextmanager
def interruptible() -> Iterator[threading.Event]:
    """Yields an event that Ctrl-C, SIGTERM or SIGHUP sets. A second signal raises at once."""
    interrupted = threading.Event()

    def handle(number: int, frame: FrameType | None) -> None:
        if interrupted.is_set():
            raise KeyboardInterrupt
        interrupted.set()
        log.info("Stopping. Press Ctrl-C again to stop without waiting.")

    in_main_thread = threading.current_thread() is threading.main_thread()
    numbers = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP) if in_main_thread else ()
    # Under nohup, SIGHUP is meant to be ignored.
    wanted = [n for n in numbers if n != signal.SIGHUP or signal.getsignal(n) != signal.SIG_IGN]
    previous = {number: signal.signal(number, handle) for number in wanted}
    try:
        yield interrupted
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler or signal.SIG_DFL)
