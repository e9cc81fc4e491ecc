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

log = logging.getLogger(__name__)

FILE = "journal.jsonl"
_READ_BYTES = 256 * 1024

Event = dict[str, Any]
MlflowStatus = Literal["FINISHED", "FAILED", "KILLED"]


class Journal:
    """Events name a run by a key of ours, since MLflow may not yet have given it an id."""

    def __init__(self, folder: Path) -> None:
        self.path = folder / FILE
        self.path.touch()
        self._unwritten, self._lock = b"", threading.Lock()
        self._open: set[str] = set()
        whole = 0
        for offset, event in self._entries():
            whole = offset
            self._track(event)
        os.truncate(self.path, whole)  # A killed process may have left half a line.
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

    def curves(self, metric: str) -> dict[str, dict[int, float]]:
        """Each run's values of the metric, by step."""
        curves: dict[str, dict[int, float]] = {}
        for _, event in self._entries():
            if metric in event.get("metrics", ()):
                curves.setdefault(event["run"], {})[event["step"]] = event["metrics"][metric]
        return curves

    def _entries(self) -> Iterator[tuple[int, Event]]:
        offset = 0
        while entries := self.read(offset):
            offset = entries[-1][0]
            yield from entries

    def _append(self, kind: str, run: str, **fields: Any) -> None:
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
        if event["kind"] == "start":
            self._open.add(event["run"])
        elif event["kind"] == "end":
            self._open.discard(event["run"])
