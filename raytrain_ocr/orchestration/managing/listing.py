"""Lists the runs and searches of a storage. It reads a few small files of each, and writes none."""

import json
import math
import os
import re
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from raytrain_ocr.errors import InputError, first_line
from raytrain_ocr.files.location import FileStat, Location, is_outage
from raytrain_ocr.orchestration.managing.folders import RunFolder, open_storage, run_folders
from raytrain_ocr.orchestration.search import trials
from raytrain_ocr.orchestration.tracking import journal
from raytrain_ocr.orchestration.tracking.events import EndEvent, LogEvent, StartEvent
from raytrain_ocr.orchestration.tracking.journal_copy import TAIL
from raytrain_ocr.runs import identity
from raytrain_ocr.runs.checkpoint import MANIFEST, WINNER, Progress, begun_steps, step_folder
from raytrain_ocr.runs.lock import is_in_use

# What reading a file raises if it is missing, cut short, or has other content than was written.
DAMAGE = (InputError, OSError, ValueError, LookupError, TypeError, AttributeError)
_TRIAL_FILE = rf"trial-\d+/{re.escape(trials.FILE)}"
_STATUS_OF = {"FINISHED": "finished", "FAILED": "failed", "KILLED": "interrupted"}


@dataclass(frozen=True)
class StoredRun:
    """A run or a search in a storage.

    Attributes:
        name: What `remove_run` takes. A search that shares its folder with a run is NAME/search.
        kind: `run` or `search`.
        folder: Its path, which any command takes as a model.
        status: `running`, `finished`, `diverged`, `failed`, `interrupted` or `damaged`.
        reason: Why it has that status, if that is known.
        step: The last step that it reached. For a search, that of its best trial.
        metric: The name of the score that it is ranked by, `train.metric`.
        metrics: The validation scores of its best checkpoint.
        trials: How many trials a search has begun. It is None for a run.
        updated: When it last trained, in seconds since the Unix epoch.
        bytes: The size of the files in its folder.
    """

    name: str
    kind: str
    folder: str
    status: str = "damaged"
    reason: str | None = None
    step: int = 0
    metric: str | None = None
    metrics: dict[str, float] = field(default_factory=dict)
    trials: int | None = None
    updated: float | None = None
    bytes: int = 0


@dataclass(frozen=True)
class Listing:
    """What `list_runs` returns."""

    storage: str
    runs: list[StoredRun]  # The most recent is last.
    bytes: int


class _History(NamedTuple):
    """What the end of a journal says about a run."""

    status: str = "interrupted"
    reason: str | None = "its process was killed"
    step: int = 0
    updated: float | None = None


def list_runs(storage: str | os.PathLike[str] | None = None) -> Listing:
    """Lists the runs and searches in a storage, without Ray, MLflow or PyTorch.

    Args:
        storage: A folder or an S3 prefix. The default is that of the config key `storage`.

    Returns:
        Each run and search with its status, its best scores and its size.
    """
    place = open_storage(storage)
    found = place.map(_describe, run_folders(place))
    runs = sorted(found, key=lambda run: (run.updated or math.inf, run.name))
    return Listing(str(place), runs, sum(run.bytes for run in runs))


def _describe(run: RunFolder) -> StoredRun:
    stored = StoredRun(run.name, run.kind, str(run.folder))
    # This is asked before and after, so that a run that ends or starts meanwhile is not "killed".
    running = False
    try:
        running, files = is_in_use(run.folder), run.files()
        updated = files[identity.FILE].modified if identity.FILE in files else None
        stored = replace(stored, bytes=sum(file.size for file in files.values()), updated=updated)
        stored = _read(run, files, stored, running)
        running = running or (stored.status == "interrupted" and is_in_use(run.folder))
    except DAMAGE as error:
        if is_outage(error):
            raise
        is_clear = isinstance(error, InputError | OSError)
        stored = replace(stored, reason=str(error) if is_clear else _unreadable(error))
    return replace(stored, status="running", reason=None) if running else stored


def _unreadable(error: Exception) -> str:
    return f"one of its files cannot be read ({type(error).__name__}: {first_line(error)})"


def _read(
    run: RunFolder, files: Mapping[str, FileStat], stored: StoredRun, running: bool
) -> StoredRun:
    if identity.REMOVING in files:
        raise InputError("it is half removed; repeat its `runs rm`")
    if not (record := identity.read_record(run.folder)):
        raise InputError(f"{identity.FILE} is missing")
    settings: dict[str, Any] = record["config"]["train"]
    metric = str(settings["metric"])
    history = _history(run, files) if journal.FILE in files else _History()

    count = None
    if run.is_search:
        names = [name.split("/")[0] for name in files if re.fullmatch(_TRIAL_FILE, name)]
        count = len(names)
        if WINNER in files and history.status == "finished" and not running:
            names = [(run.folder / WINNER).read().decode().strip()]  # The others need not be read.
        found = run.folder.map(trials.read_trial, [run.folder / name for name in names])
        scored = (trial for trial in found if trial.scored)
        best = min(scored, key=lambda trial: (trial.error(metric), trial.number), default=None)
        step, saved = (best.outcome.step, best.outcome.saved) if best else (0, Progress())
        is_complete = WINNER in files
    else:
        saved = _newest_progress(run.folder, files)
        step = max(history.step, saved.step)
        is_complete = isinstance(settings["steps"], int) and saved.step >= settings["steps"]
    if history.updated is None:  # It has no journal, so only its files tell how it ended.
        history = _History("finished" if is_complete else "interrupted", None, 0, stored.updated)
    return replace(
        stored,
        status=history.status,
        reason=history.reason,
        step=int(step),
        metric=metric,
        metrics={name: float(value) for name, value in saved.best_metrics.items()},
        trials=count,
        updated=history.updated,
    )


def _history(run: RunFolder, files: Mapping[str, FileStat]) -> _History:
    """Reads the journal backwards, only as far as the last event that shows training."""
    history, key = _History(), None
    size, has_tail = files[journal.FILE].size, journal.FILE + TAIL in files
    for event in journal.read_backwards(run.folder / journal.FILE, size, has_tail):
        is_trial = run.is_search and "-" in event.run
        is_progress = isinstance(event, LogEvent) and any(
            name.startswith(("train/", "val/")) for name in event.metrics
        )
        is_own_change = isinstance(event, StartEvent | EndEvent) and not is_trial
        if not (is_progress or is_own_change):
            continue
        if key is None:
            key, history = event.run, history._replace(updated=event.time / 1000)
            if isinstance(event, EndEvent):
                status = str(event.tags.get("status") or _STATUS_OF[event.status])
                history = history._replace(status=status, reason=event.tags.get("reason") or None)
        if run.is_search or event.run != key:  # Another key is that of an earlier attempt.
            break
        if isinstance(event, LogEvent):
            return history._replace(step=event.step)
    return history


def _newest_progress(run: Location, files: Mapping[str, FileStat]) -> Progress:
    """Returns the progress in the newest checkpoint that has all its files. It verifies none.

    `Checkpoint.open` would also build the config, which takes far longer and may need a plugin.
    """
    is_damaged = False
    for step in reversed(begun_steps(run)):
        folder = step_folder(run, step)
        inside = f"checkpoints/{folder.name}/"
        is_listed = inside + MANIFEST in files  # It is not if a symbolic link leads to it.
        if run.remote and not is_listed:  # Its upload was interrupted.
            continue
        with suppress(FileNotFoundError, ValueError, KeyError, TypeError):
            manifest = json.loads((folder / MANIFEST).read())
            if not is_listed or all(inside + name in files for name in manifest["checksums"]):
                return Progress(**manifest["progress"])
        is_damaged = True
    if is_damaged:
        raise InputError("none of its checkpoints is whole")
    return Progress()
