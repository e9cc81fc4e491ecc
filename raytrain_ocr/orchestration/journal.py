"""An append-only file of what happened, from which MLflow is fed whenever it can be."""

import json
import logging
import os
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Literal

log = logging.getLogger(__name__)

FILE = "journal.jsonl"

Event = dict[str, Any]
MlflowStatus = Literal["FINISHED", "FAILED", "KILLED"]


class Journal:
    """Events name a run by a key of ours, since MLflow may not yet have given it an id."""

    def __init__(self, folder: Path) -> None:
        self.path = folder / FILE
        self.path.touch()
        self._unwritten = b""
        self._open: set[str] = set()
        whole = 0
        for whole, event in self.read(0):  # noqa: B007
            self._track(event)
        os.truncate(self.path, whole)  # A killed process may have left half a line.
        self.end_all("KILLED", {"status": "interrupted", "reason": "its process was killed"})

    def start(self, run: str, name: str, parent: str | None, config: Event, tags: Event) -> None:
        self._append("start", run, name=name, parent=parent, config=config, tags=tags)

    def log(self, run: str, step: int, metrics: dict[str, float], tags: Event) -> None:
        self._append("log", run, step=step, metrics=metrics, tags=tags)

    def end(self, run: str, status: MlflowStatus, tags: Event, checkpoints: str | None) -> None:
        self._append("end", run, status=status, tags=tags, checkpoints=checkpoints)

    def end_all(self, status: MlflowStatus, tags: Event) -> None:
        for run in sorted(self._open):
            self.end(run, status, tags, None)

    def read(self, offset: int) -> Iterator[tuple[int, Event]]:
        """Each whole event after `offset`, with the offset of its end."""
        with self.path.open("rb") as file:
            file.seek(offset)
            for line in file:
                if not line.endswith(b"\n"):
                    return
                offset += len(line)
                yield offset, json.loads(line)

    def _append(self, kind: str, run: str, **fields: Any) -> None:
        event = {"kind": kind, "run": run, "time": int(time.time() * 1000), **fields}
        self._track(event)
        behind = bool(self._unwritten)
        self._unwritten += json.dumps(event).encode() + b"\n"
        try:
            with self.path.open("ab", buffering=0) as file:
                self._unwritten = self._unwritten[file.write(self._unwritten) :]
        except OSError as error:
            if not behind:
                log.warning(f"Cannot write {self.path} ({error.strerror}); trying again later.")

    def _track(self, event: Event) -> None:
        if event["kind"] == "start":
            self._open.add(event["run"])
        elif event["kind"] == "end":
            self._open.discard(event["run"])
