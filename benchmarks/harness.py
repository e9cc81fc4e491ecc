"""What the rows of the table share: their options, fresh processes, and timed commands."""

import atexit
import io
import json
import multiprocessing
import os
import subprocess
import sys
import time
import traceback
from collections.abc import Callable
from contextlib import redirect_stderr
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar
from unittest.mock import patch

from joblib.externals.loky import get_reusable_executor

from raytrain_ocr.files.location import Location
from raytrain_ocr.orchestration.tracking import journal

T = TypeVar("T")

ROOT = Path(__file__).resolve().parent.parent
# A fresh process is forked from one that has imported these, and has not touched the GPU.
multiprocessing.set_forkserver_preload(["torch._dynamo", "raytrain_ocr.training.trainer"])


@dataclass(frozen=True)
class Options:
    data: Path  # Holds receipts/ and formulas/, each with train.txt and val.txt.
    recipe: Path  # Our config for the receipts.
    overrides: tuple[str, ...]  # For our side of every row.
    scratch: Path
    tiny: bool
    base: str  # The pretrained model to fine-tune.
    profiles: Path | None = None  # Where the step rows write their kernel profiles.

    def lists(self, name: str) -> dict[str, str]:
        """The label lists of a data set, by config key."""
        lists = {"data.root": str(self.data / name)}
        for split, few in [("train", 128), ("val", 16)]:
            path = self.data / name / f"{split}.txt"
            lists[f"data.{split}"] = str(self.head(path, few) if self.tiny else path)
        return lists

    def head(self, labels: Path, count: int) -> Path:
        short = self.scratch / f"{labels.parent.name}-{count}-{labels.name}"
        if not short.exists():  # Another row may be reading it.
            Location.of(short).write(b"".join(labels.read_bytes().splitlines(True)[:count]))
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
    program = [] if options.recipe.suffix == ".py" else ["-m", "raytrain_ocr", verb]
    command = [sys.executable, *program, options.recipe, *overrides, "--json"]
    began = time.time()
    done = subprocess.run(command, capture_output=True, text=True, env=os.environ | env)
    seconds, result = time.time() - began, json.loads(done.stdout or "{}")
    if done.returncode and result.get("status") != "diverged":
        raise RuntimeError(f"raytrain-ocr {verb} failed:\n{done.stderr[-2000:]}")
    events = logged_in(options.scratch / name)
    for note in {event["tags"].get("latest_note") for event in events} - {None}:
        print(note, file=sys.stderr)  # A fast path may have given way.
    logs = [
        Log(event["time"] / 1000 - began, event["step"], event["metrics"])
        for event in events
        if "train/loss" in event["metrics"]
    ]
    return Run(seconds, logs, result)


def logged_in(folder: Path) -> list[dict[str, Any]]:
    """The logs in the journal of the run or search below `folder`, which may still be running."""
    texts = (file.read_text() for file in folder.rglob(journal.FILE))
    events = (json.loads(line) for text in texts for line in text.split("\n")[:-1])
    return [event for event in events if event["kind"] == "log"]


def breakdown(run: Run) -> str:
    """The steps' share is of the time seen from outside, which has Python's own start and end."""
    seconds = run.result["seconds"]
    phases = ", ".join(f"{name.replace('_', '-')} {value:.1f}" for name, value in seconds.items())
    return f"{seconds['steps'] / run.seconds:.0%} of {run.seconds:.1f} s ({phases})"


def apart(function: Callable[..., T], *arguments: object, **env: str) -> T:
    """In a fresh process, so that no side inherits the other's memory or settings."""
    context: Any = multiprocessing.get_context("spawn" if env else "forkserver")
    reader, writer = context.Pipe(duplex=False)
    process = context.Process(target=_answer, args=(writer, function, arguments))
    with patch.dict(os.environ, env), writer:
        process.start()
    try:
        result, printed, failure = reader.recv()
        process.join(10)
    finally:
        process.kill()
    print(printed, end="", file=sys.stderr)
    if failure:
        raise RuntimeError(failure)
    return result


def _answer(writer: Any, function: Callable[..., object], arguments: tuple[object, ...]) -> None:
    result = failure = None
    with redirect_stderr(io.StringIO()) as printed:
        try:
            result = function(*arguments)
        except Exception:
            failure = traceback.format_exc()
    get_reusable_executor().shutdown()  # Packing's processes would idle for five minutes.
    atexit._run_exitfuncs()  # A child of multiprocessing skips them, so joblib warns of leaks.
    writer.send((result, printed.getvalue(), failure))
