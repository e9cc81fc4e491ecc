"""The journal: an append-only file of a run's events, which are sent to MLflow when it is up."""

import logging
import os
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from itertools import accumulate
from pathlib import Path
from typing import Any, NamedTuple

from raytrain_ocr.files.location import Location
from raytrain_ocr.orchestration.tracking.events import (
    EndEvent,
    EvaluationEvent,
    Event,
    FileEvent,
    LogEvent,
    MlflowStatus,
    ModelEvent,
    SamplesEvent,
    StartEvent,
    TaggedEvent,
    Tags,
    ViewEvent,
    parse_event,
)
from raytrain_ocr.orchestration.tracking.journal_copy import read_copy, restore_copy
from raytrain_ocr.runs.lease import lease_on

log = logging.getLogger(__name__)

FILE = "journal.jsonl"
BOOKMARK = "journal.sent"  # It says how much of the journal MLflow has. See `Delivery`.
EVALUATIONS = "evaluations"  # A folder of events from `eval`, one in each file.
_READ_BYTES = 256 * 1024
_FIRST_BYTES_FROM_THE_END = 16 * 1024


class Entry(NamedTuple):
    end: int  # The offset in the file just after the event's line.
    event: Event


def relocate(path: str, old: str, new: str) -> str:
    """Returns where `path` is after the folder `old` was moved to `new`."""
    return new + path.removeprefix(old) if f"{path}/".startswith(f"{old}/") else path


def read_backwards(file: Location, size: int, has_tail: bool = False) -> Iterator[Event]:
    """Yields the complete events in the first `size` bytes of a journal, the last one first.

    It reads only as much as is asked for, and changes nothing. A journal in S3 that has a tail is
    read whole. See `journal_copy`.
    """
    if has_tail:
        yield from map(parse_event, reversed(read_copy(file).splitlines()))
        return
    end, length, rest, is_cut = size, _FIRST_BYTES_FROM_THE_END, b"", True
    while end:
        start = max(end - length, 0)
        lines = (file.read_range(start, end) + rest).split(b"\n")
        rest = lines.pop(0) if start else b""
        if is_cut and lines:  # What follows the last newline is nothing, or half a line.
            is_cut = False
            lines.pop()
        yield from map(parse_event, reversed(lines))
        end, length = start, 4 * length


class Journal:
    """The events of a run, or of a search and its trials. `events` describes each kind.

    The argument `run` of each writing method is our own key for a run, not MLflow's id.

    Args:
        folder: The folder of the run or search. The journal is created there if it is missing.
        abandoned: Whether no other machine is writing the run. If so, a run that the journal shows
            as running was killed, and is ended now.
    """

    def __init__(self, folder: Location | Path, abandoned: bool = True) -> None:
        self.run = Location.of(str(folder))
        self.path = self.run.local / FILE
        if self.run.remote and restore_copy(self.run / FILE):
            self.path.with_name(BOOKMARK).unlink(missing_ok=True)
        self.path.touch()
        self.sync: Callable[[], None] = lambda: None  # Waits until the copy in S3 is complete.
        self._lease = lease_on(self.run)
        self._unwritten, self._lock = b"", threading.Lock()
        self.starts: dict[str, StartEvent] = {}  # The latest start of each run.
        self.with_weights: set[str] = set()  # Runs that saved a checkpoint, and their parents.
        self._running: set[str] = set()
        self._replaced: set[str] = set()  # Runs whose folder now holds a later attempt.
        self._past_locations: set[str] = set()  # Every path at which this folder has been.
        self._runs_by_folder: dict[str, str] = {}
        self._evaluations: set[bytes] = set()
        complete_bytes = 0
        for entry in self._entries():
            complete_bytes = entry.end
            self._update_state(entry.event)
        os.truncate(self.path, complete_bytes)  # A killed process may have left half a line.
        if not complete_bytes:
            self.path.with_name(BOOKMARK).unlink(missing_ok=True)
        self._add_evaluations()
        if abandoned:
            self.end_all("KILLED", {"status": "interrupted", "reason": "its process was killed"})

    def start(
        self, run: str, name: str, parent: str | None, config: dict[str, Any], tags: Tags
    ) -> None:
        self._append(StartEvent(run, _now(), name, parent, config, tags))

    def log(self, run: str, step: int, metrics: dict[str, float], tags: Tags) -> None:
        self._append(LogEvent(run, _now(), step, metrics, tags))

    def end(self, run: str, status: MlflowStatus, tags: Tags, checkpoints: str | None) -> None:
        self._append(EndEvent(run, _now(), status, tags, checkpoints))

    def show_samples(self, run: str, checkpoint: str, train: list[str], val: list[str]) -> None:
        self._append(SamplesEvent(run, _now(), checkpoint, train, val))

    def publish(self, run: str, checkpoint: str) -> None:
        self._append(ModelEvent(run, _now(), checkpoint))

    def compare(self, run: str, keys: list[str], metric: str) -> None:
        self._append(ViewEvent(run, _now(), keys, metric))

    def attach(self, run: str, file: str) -> None:
        self._append(FileEvent(run, _now(), file))

    def end_all(self, status: MlflowStatus, tags: Tags) -> None:
        """Ends every run that has started and not ended."""
        for run in sorted(self._running):
            self.end(run, status, tags, None)

    def read(self, offset: int) -> list[Entry]:
        """Returns the next complete events after the byte `offset`, about 256 KiB at a time."""
        with self._lock, self.path.open("rb") as file:
            file.seek(offset)
            text = b"".join(file.readlines(_READ_BYTES))
            # Events that did not fit on a full disk are included, so that a server still gets them.
            if (beyond := file.tell() - self.path.stat().st_size) >= 0:
                text += self._unwritten[beyond:]
        lines = text.split(b"\n")[:-1]
        ends = accumulate(len(line) + 1 for line in lines)
        return [
            Entry(offset + end, parse_event(line)) for end, line in zip(ends, lines, strict=True)
        ]

    def with_current_paths(self, event: Event) -> Event:
        """Returns the event with paths that lead to where the run's folder is now.

        If the folder now holds a later attempt, the event's files are gone and its paths are empty.
        """
        if event.run in self._replaced:
            return event.map_paths(lambda _: "")
        return event.map_paths(self._current_path)

    def curves(self, metric: str) -> dict[str, dict[int, float]]:
        """Returns the values of a metric as {run key: {step: value}}."""
        curves: dict[str, dict[int, float]] = {}
        for _, event in self._entries():
            if isinstance(event, LogEvent) and metric in event.metrics:
                curves.setdefault(event.run, {})[event.step] = event.metrics[metric]
        return curves

    def _current_path(self, path: str) -> str:
        # One past location may be inside another, so the longest match wins.
        suffixes = (relocate(path, old, "") for old in self._past_locations.copy())
        suffix = min(suffixes, key=len, default=path)
        return path if suffix == path else self.run.uri + suffix

    def _add_evaluations(self) -> None:
        for file in (self.run / EVALUATIONS).children():
            with suppress(OSError, ValueError):  # It is damaged, or is being written.
                event = parse_event(file.read())
                if isinstance(event, EvaluationEvent) and event.to_line() not in self._evaluations:
                    self._append(event)

    def _entries(self) -> Iterator[Entry]:
        offset = 0
        while entries := self.read(offset):
            offset = entries[-1].end
            yield from entries

    def _append(self, event: Event) -> None:
        if self._lease and self._lease.lost:  # Another process records the run now.
            return
        self._update_state(event)
        with self._lock:
            already_failing = bool(self._unwritten)
            self._unwritten += event.to_line()
            try:
                with self.path.open("ab", buffering=0) as file:
                    self._unwritten = self._unwritten[file.write(self._unwritten) :]
            except OSError as error:
                if not already_failing:
                    log.warning(f"Cannot write {self.path} ({error.strerror}); will try again.")
        # The run's folder must not get ahead of its journal, in case this machine is lost.
        if not isinstance(event, LogEvent) or _mentions_checkpoint(event):
            self.sync()

    def _update_state(self, event: Event) -> None:
        run = event.run
        if isinstance(event, StartEvent):
            self._running.add(run)
            self.starts[run] = event
            if folder := event.tags.get("folder"):
                if not event.parent:
                    self._past_locations.add(folder)
                previous = self._runs_by_folder.get(self._current_path(folder), run)
                self._replaced = (self._replaced | {previous}) - {run}
                self._runs_by_folder[self._current_path(folder)] = run
        elif isinstance(event, EndEvent):
            self._running.discard(run)
        elif isinstance(event, EvaluationEvent):
            self._evaluations.add(event.to_line())
        if _mentions_checkpoint(event):
            parent = self.starts[run].parent if run in self.starts else None
            self.with_weights |= {run, parent or run}


def _mentions_checkpoint(event: Event) -> bool:
    if isinstance(event, LogEvent) and any(name.startswith("best/") for name in event.metrics):
        return True
    return isinstance(event, TaggedEvent) and bool(event.tags.get("last_checkpoint"))


def _now() -> int:
    return int(time.time() * 1000)
