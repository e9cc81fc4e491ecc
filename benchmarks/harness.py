"""What the rows of the table share: their options, fresh processes, and timed commands."""

import json
import multiprocessing
import os
import subprocess
import sys
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar
from unittest.mock import patch

from joblib.externals.loky import get_reusable_executor

from raytrain_ocr.orchestration import journal

T = TypeVar("T")


@dataclass(frozen=True)
class Options:
    data: Path  # Holds receipts/ and formulas/, each with train.txt and val.txt.
    recipe: Path  # Our config for the receipts.
    overrides: tuple[str, ...]  # For our side of every row.
    scratch: Path
    tiny: bool

    def lists(self, name: str) -> dict[str, str]:
        """The label lists of a data set, by config key."""
        lists = {"data.root": str(self.data / name)}
        for split, few in [("train", 128), ("val", 16)]:
            path = self.data / name / f"{split}.txt"
            lists[f"data.{split}"] = str(self.head(path, few) if self.tiny else path)
        return lists

    def head(self, labels: Path, count: int) -> Path:
        short = self.scratch / f"{labels.parent.name}-{count}-{labels.name}"
        short.write_bytes(b"".join(labels.read_bytes().splitlines(keepends=True)[:count]))
        return short

    def receipts(self, name: str, changes: dict[str, Any]) -> list[str]:
        """The overrides for one run on one worker. `name` is `storage` or `storage/run`."""
        row, _, run = name.partition("/")
        place = {"storage": str(self.scratch / row), "name": run or "run", "cluster.workers": 1}
        short = {"train.steps": 8, "train.log_every": 2} if self.tiny else {}
        return [*as_overrides(self.lists("receipts") | place | short), *self.overrides,
                *as_overrides(changes)]  # fmt: skip


@dataclass(frozen=True)
class Log:
    seconds: float  # Since the command was started.
    step: int
    metrics: dict[str, float]


@dataclass(frozen=True)
class Run:
    seconds: float
    logs: list[Log]
    result: dict[str, Any]


def as_overrides(values: dict[str, Any]) -> list[str]:
    return [f"{key}={json.dumps(value)}" for key, value in values.items()]


def timed(verb: str, options: Options, name: str, changes: dict[str, Any], **env: str) -> Run:
    """Runs `raytrain-ocr VERB` on the receipts, and reads from its journal when it logged what."""
    overrides = options.receipts(name, changes)
    command = [sys.executable, "-m", "raytrain_ocr", verb, options.recipe, *overrides, "--json"]
    began = time.time()
    done = subprocess.run(command, capture_output=True, text=True, env=os.environ | env)
    seconds, result = time.time() - began, json.loads(done.stdout or "{}")
    if done.returncode and result.get("status") != "diverged":
        raise RuntimeError(f"raytrain-ocr {verb} failed:\n{done.stderr[-2000:]}")
    (written,) = (options.scratch / name).rglob(journal.FILE)
    events = [json.loads(line) for line in written.read_text().splitlines()]
    for note in {event.get("tags", {}).get("latest_note") for event in events} - {None}:
        print(note, file=sys.stderr)  # A fast path may have given way.
    logs = [
        Log(event["time"] / 1000 - began, event["step"], event["metrics"])
        for event in events
        if event.get("metrics")
    ]
    return Run(seconds, logs, result)


def apart(function: Callable[..., T], *arguments: object, **env: str) -> T:
    """In a fresh process, so that no side inherits the other's memory or settings."""
    spawn = multiprocessing.get_context("spawn")
    with patch.dict(os.environ, env), ProcessPoolExecutor(1, spawn) as process:
        result = process.submit(function, *arguments).result()
        process.submit(_end_packing_processes).result()
        return result


def _end_packing_processes() -> None:
    """A child of multiprocessing would wait for them, and they idle for five minutes."""
    get_reusable_executor().shutdown()
