"""An append-only file of what happened, from which MLflow is fed whenever it can be."""

import json
import logging
import os
import threading
import time
from collections.abc import Iterator
from itertools import accumulate
from pathlib import Path
from typing import Any, Literal

from raytrain_ocr.location import Location
from raytrain_ocr.orchestration.lease import lease_on
from raytrain_ocr.orchestration.tracking.journal_copy import merged

log = logging.getLogger(__name__)

FILE = "journal.jsonl"
BOOKMARK = "journal.sent"
PATH_TAGS = ("folder", "best_checkpoint", "last_checkpoint")
_PATH_FIELDS = ("checkpoints", "checkpoint", "file")
_READ_BYTES = 256 * 1024

Event = dict[str, Any]
MlflowStatus = Literal["FINISHED", "FAILED", "KILLED"]


def relocated(path: str, old: str, new: str) -> str:
    """Where `path` is, now that the folder `old` has become `new`."""
    return new + path.removeprefix(old) if f"{path}/".startswith(f"{old}/") else path


class Journal:
    """Events name a run by a key of ours, since MLflow may not yet have given it an id."""

    def __init__(self, folder: Location | Path, abandoned: bool = True) -> None:
        """`abandoned` says that no other machine is writing the run, so none of it is running."""
        self.run = Location.of(str(folder))
        self.path = self.run.local / FILE
        self.path.touch()
        if self.run.remote and (self.run / FILE).exists():
            self._take_in((self.run / FILE).read())
        self._lease = lease_on(self.run)
        self._unwritten, self._lock = b"", threading.Lock()
        self._open: set[str] = set()
        self._places: set[str] = set()  # Where this folder has been.
        self.starts: dict[str, Event] = {}  # The latest of each run.
        self.with_weights: set[str] = set()  # Runs that saved a checkpoint, and their parents.
        self._replaced: set[str] = set()  # Runs whose folder holds a later attempt.
        self._runs_by_folder: dict[str, str] = {}
        whole = 0
        for offset, event in self._entries():
            whole = offset
            self._track(event)
        os.truncate(self.path, whole)  # A killed process may have left half a line.
        if not whole:
            self.path.with_name(BOOKMARK).unlink(missing_ok=True)
        if abandoned:
            self.end_all("KILLED", {"status": "interrupted", "reason": "its process was killed"})

    def start(self, run: str, name: str, parent: str | None, config: Event, tags: Event) -> None:
        self._append("start", run, name=name, parent=parent, config=config, tags=tags)

    def log(self, run: str, step: int, metrics: dict[str, float], tags: Event) -> None:
        self._append("log", run, step=step, metrics=metrics, tags=tags)

    def end(self, run: str, status: MlflowStatus, tags: Event, checkpoints: str | None) -> None:
        self._append("end", run, status=status, tags=tags, checkpoints=checkpoints)

    def show_samples(self, run: str, checkpoint: str, train: list[str], val: list[str]) -> None:
        self._append("samples", run, checkpoint=checkpoint, train=train, val=val)

    def publish(self, run: str, checkpoint: str) -> None:
        self._append("model", run, checkpoint=checkpoint)

    def compare(self, run: str, keys: list[str], metric: str) -> None:
        self._append("view", run, keys=keys, metric=metric)

    def attach(self, run: str, file: str) -> None:
        self._append("file", run, file=file)

    def end_all(self, status: MlflowStatus, tags: Event) -> None:
        for run in sorted(self._open):
            self.end(run, status, tags, None)

    def read(self, offset: int) -> list[tuple[int, Event]]:
        """The next whole events after `offset`, each with the offset of its end."""
        with self._lock, self.path.open("rb") as file:
            file.seek(offset)
            text = b"".join(file.readlines(_READ_BYTES))
            # What a full disk has refused can still reach a server.
            if (beyond := file.tell() - self.path.stat().st_size) >= 0:
                text += self._unwritten[beyond:]
        lines = text.split(b"\n")[:-1]
        ends = accumulate(len(line) + 1 for line in lines)
        return [(offset + end, json.loads(line)) for end, line in zip(ends, lines, strict=True)]

    def with_current_paths(self, event: Event) -> Event:
        """Paths follow a folder that has moved, and are blank once it holds a later attempt."""

        def current(values: Event, names: tuple[str, ...]) -> Event:
            paths = {name: values[name] for name in names if values.get(name)}
            replaced = event["run"] in self._replaced
            return values | {k: "" if replaced else self._here(v) for k, v in paths.items()}

        return current(event, _PATH_FIELDS) | {"tags": current(event.get("tags", {}), PATH_TAGS)}

    def curves(self, metric: str) -> dict[str, dict[int, float]]:
        """Each run's values of the metric, by step."""
        curves: dict[str, dict[int, float]] = {}
        for _, event in self._entries():
            if metric in event.get("metrics", ()):
                curves.setdefault(event["run"], {})[event["step"]] = event["metrics"][metric]
        return curves

    def _here(self, path: str) -> str:
        moved = (relocated(path, old, "") for old in self._places.copy())
        below = min(moved, key=len, default=path)  # One place may lie within another.
        return path if below == path else self.run.uri + below

    def _take_in(self, stored: bytes) -> None:
        local = self.path.read_bytes()
        if (both := merged(stored, local)) != local:
            if not both.startswith(local):
                self.path.with_name(BOOKMARK).unlink(missing_ok=True)
            Location.of(self.path).write(both)

    def _entries(self) -> Iterator[tuple[int, Event]]:
        offset = 0
        while entries := self.read(offset):
            offset = entries[-1][0]
            yield from entries

    def _append(self, kind: str, run: str, **fields: Any) -> None:
        if self._lease and self._lease.lost:  # The run is another process's to record now.
            return
        event = {"kind": kind, "run": run, "time": int(time.time() * 1000), **fields}
        self._track(event)
        with self._lock:
            behind = bool(self._unwritten)
            self._unwritten += json.dumps(event).encode() + b"\n"
            try:
                with self.path.open("ab", buffering=0) as file:
                    self._unwritten = self._unwritten[file.write(self._unwritten) :]
            except OSError as error:
                if not behind:
                    log.warning(f"Cannot write {self.path} ({error.strerror}); will try again.")

    def _track(self, event: Event) -> None:
        run: str = event["run"]
        tags = event.get("tags", {})
        if event["kind"] == "start":
            self._open.add(run)
            self.starts[run] = event
            if folder := tags.get("folder"):
                if not event["parent"]:
                    self._places.add(folder)
                before: str = self._runs_by_folder.get(self._here(folder), run)
                self._replaced = (self._replaced | {before}) - {run}
                self._runs_by_folder[self._here(folder)] = run
        elif event["kind"] == "end":
            self._open.discard(run)
        best = any(name.startswith("best/") for name in event.get("metrics", ()))
        if best or tags.get("last_checkpoint"):
            self.with_weights |= {run, self.starts.get(run, {}).get("parent") or run}
