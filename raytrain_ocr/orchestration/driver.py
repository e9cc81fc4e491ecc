"""What a run and a search both do before and after their training."""

import logging
import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from types import FrameType

from raytrain_ocr.checkpoint import MANIFEST, Checkpoint, latest_valid_checkpoint
from raytrain_ocr.config import Config, with_values
from raytrain_ocr.data.splits import PackedData, pack_data
from raytrain_ocr.data.storage import shards
from raytrain_ocr.data.storage.packing import delete_pack, outdated_packs
from raytrain_ocr.errors import InputError
from raytrain_ocr.location import Location
from raytrain_ocr.orchestration.cluster.connection import Connection, node_resources
from raytrain_ocr.orchestration.cluster.preflight import check_nodes
from raytrain_ocr.orchestration.cluster.resources import Layout, is_small, lay_out
from raytrain_ocr.orchestration.identity import SEARCH, check_folder, with_defaults_of
from raytrain_ocr.orchestration.lock import is_in_use, locked
from raytrain_ocr.orchestration.tracking.mlflow_client import ARTIFACTS, DATABASE
from raytrain_ocr.orchestration.tracking.tracker import Tracker
from raytrain_ocr.timing import CommandClock
from raytrain_ocr.training.material import Examination
from raytrain_ocr.training.plan import make_plan
from raytrain_ocr.training.report import Report
from raytrain_ocr.uris import check_tracking_uri, redact

log = logging.getLogger(__name__)

# Told of each report, with the name of the run or trial.
Watcher = Callable[[str, Report], None]


@dataclass(frozen=True)
class Prepared:
    config: Config
    data: PackedData
    steps: int
    parameters: int
    examination: Examination
    newest: Checkpoint | None


@contextmanager
def prepared(config: Config, run: Location) -> Iterator[Prepared]:
    """Locks the folder and checks the data, before any worker is started."""
    uri = config.tracking.uri
    check_tracking_uri(uri)
    if "/runtime_resources/working_dir_files/" in str(run):
        raise InputError(
            "In a Ray job, the working directory is deleted when the job ends, and the run would "
            "go with it. Set storage to an absolute path or to s3://."
        )
    if config.name.startswith((DATABASE, ARTIFACTS)):
        raise InputError(f"MLflow needs the name {config.name} in the storage. Give another name=.")
    # Ray stores what it hands to trials, and they have no use for the password.
    config = with_values(config, {"tracking.uri": uri and redact(uri)})
    for folder in dict.fromkeys([Location.of(config.storage) / config.name, run]):
        check_folder(folder)
    with locked(run):
        config = with_defaults_of(run, config)
        newest, _ = latest_valid_checkpoint(run, verify=False)  # The workers verify it.
        if newest and newest.config.train.init_from and config.train.init_from:
            log.info("This run has weights of its own by now, so train.init_from is not read.")
            config = with_values(config, {"train.init_from": newest.config.train.init_from})
        else:
            config = with_absolute_source(config)
        data = pack_data(config, packs_folder(config))
        steps, parameters, examination = _announce_plan(config, data, bool(newest))
        _remove_outdated_packs(config, data, run)  # Only now that the new ones have proved usable.
        if newest and newest.progress.step >= steps:  # Then no worker will.
            newest, _ = latest_valid_checkpoint(run)
        yield Prepared(config, data, steps, parameters, examination, newest)


def with_absolute_source(config: Config) -> Config:
    """Workers have another working directory."""
    source = config.train.init_from
    return with_values(config, {"train.init_from": source and str(Checkpoint.find(source).folder)})


def packs_folder(config: Config) -> Location:
    return Location.of(config.storage) / ".packs"


def _remove_outdated_packs(config: Config, data: PackedData, run: Location) -> None:
    """Not while another run of the storage is under way, since it may be reading them."""
    if not (outdated := outdated_packs(packs_folder(config), data.train + data.val)):
        return
    runs = (f for top in Location.of(config.storage).folders() for f in (top, top / SEARCH))
    if not any(is_in_use(other) for other in runs if other != run):
        for folder in outdated:
            delete_pack(folder)


def _announce_plan(
    config: Config, data: PackedData, resuming: bool
) -> tuple[int, int, Examination]:
    """The numbers of steps and of parameters, and what the workers need not find out again."""
    plan = make_plan(config, data, resuming)
    for note in plan.notes:
        log.info(note)
    return plan.steps, plan.parameters, plan.material.examination


@contextmanager
def tracked(config: Config, run: Location) -> Iterator[Tracker]:
    """However the block ends, it leaves no MLflow run open."""
    tracker = Tracker(config, run)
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


def log_breakdown(tracker: Tracker, key: str, step: int, clock: CommandClock) -> None:
    """Last of all, so that the wait for MLflow is in it."""
    tracker.flush()
    tracker.journal.log(key, step, {f"time/{k}": v for k, v in clock.breakdown().items()}, {})


@contextmanager
def on_cluster(
    connection: Connection, ready: Prepared, run: Location, trials: int | None = None
) -> Iterator[Layout]:
    config = ready.config
    needed = [pack.folder / shards.MANIFEST for pack in ready.data.train + ready.data.val]
    if config.train.init_from and not ready.newest:
        needed.append(Location.of(config.train.init_from) / MANIFEST)
    connection.wait()
    small = is_small(config, ready.parameters)
    layout = lay_out(config.cluster, node_resources(), trials, config.tune.concurrency, small)
    check_nodes(run, needed, on_gpu=layout.gpus > 0)
    yield layout
    connection.release()
    with suppress(OSError):
        (run / "ray").delete()  # Ray's own files; a run resumes without them.


@contextmanager
def interruptible() -> Iterator[threading.Event]:
    """Ctrl-C, SIGTERM or a lost terminal sets the event. A second signal raises at once."""
    asked = threading.Event()

    def ask(number: int, frame: FrameType | None) -> None:
        if asked.is_set():
            raise KeyboardInterrupt
        asked.set()
        log.info("Stopping. Press Ctrl-C again not to wait.")

    in_main_thread = threading.current_thread() is threading.main_thread()
    numbers = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP) if in_main_thread else ()
    # Under nohup, a lost terminal is meant to be ignored.
    wanted = [n for n in numbers if n != signal.SIGHUP or signal.getsignal(n) != signal.SIG_IGN]
    previous = {number: signal.signal(number, ask) for number in wanted}
    try:
        yield asked
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler or signal.SIG_DFL)
