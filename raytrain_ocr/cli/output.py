"""What the commands print. Results go to standard output, and all else to standard error."""

from __future__ import annotations

import io
import json
import logging
import math
import os
import shlex
import shutil
import signal
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, redirect_stdout
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, TextIO

import typer
from rich.box import SIMPLE_HEAD
from rich.console import Console
from rich.progress import BarColumn, Progress, TaskID, TextColumn, TimeRemainingColumn
from rich.table import Table

from raytrain_ocr.errors import InputError, RunError

if TYPE_CHECKING:
    from raytrain_ocr.config import Config
    from raytrain_ocr.orchestration.search.tune import SearchResult
    from raytrain_ocr.orchestration.tracking.results import RunResult
    from raytrain_ocr.training.report import Report

# No markup anywhere: a label such as `[red]` stays text.
_PLAIN: dict[str, Any] = {"markup": False, "highlight": False, "emoji": False, "soft_wrap": True}
_messages = Console(stderr=True, **_PLAIN)
LINE_EVERY_SECONDS = 20


@dataclass(frozen=True)
class Output:
    as_json: bool
    stdout: TextIO

    def result(self, value: dict[str, Any], for_people: list[str] | list[str | Table]) -> None:
        if self.as_json:
            print(json.dumps(_finite(value), ensure_ascii=False), file=self.stdout, flush=True)
            return
        self.early(for_people)

    def early(self, for_people: list[str] | list[str | Table]) -> None:
        """A part of the result that need not wait for the rest. JSON has it all at the end."""
        if self.as_json:
            return
        console = Console(file=self.stdout, width=None if self.stdout.isatty() else 200, **_PLAIN)
        for part in for_people:
            if isinstance(part, str):
                print(part, file=self.stdout, flush=True)
            else:
                console.print(part)


class _MessageHandler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        _messages.print(
            record.getMessage(), style="yellow" if record.levelno > logging.INFO else ""
        )


@contextmanager
def command(as_json: bool) -> Iterator[Output]:
    """Turns each kind of failure into one message and its exit status."""
    logger = logging.getLogger("raytrain_ocr")
    logger.handlers, logger.propagate = [_MessageHandler()], False
    logger.setLevel(logging.INFO)
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):  # Labels are read as UTF-8, whatever the locale.
            stream.reconfigure(encoding="utf-8", errors="backslashreplace")
    out = Output(as_json, sys.stdout)
    try:
        with redirect_stdout(sys.stderr):  # Whatever a library prints is no part of the result.
            yield out
    except KeyboardInterrupt:
        _messages.print("Interrupted. The same command resumes a run or a search.")
        raise typer.Exit(130) from None
    except BrokenPipeError:
        raise
    except (InputError, RunError, OSError) as error:
        _messages.print(f"Error: {error}", style="red")
        raise typer.Exit(2 if isinstance(error, InputError) else 1) from None


@contextmanager
def live_progress(config: Config) -> Iterator[Callable[[str, Report], None]]:
    """A bar for each running trial on a terminal; elsewhere, a line now and then."""
    text = TextColumn("{task.fields[text]}", markup=False)
    columns = TextColumn("{task.description}", markup=False), BarColumn(12), TimeRemainingColumn()
    bars: dict[str, TaskID] = {}
    printed_at: dict[str, float] = {}

    def watch(name: str, report: Report) -> None:
        line = _progress_line(report, config)
        if name not in bars:
            bars[name], printed_at[name] = progress.add_task(name, text=line), time.monotonic()
        if report.metrics:
            progress.update(bars[name], completed=report.step, total=report.steps, text=line)
        due = not _messages.is_terminal and time.monotonic() - printed_at[name] > LINE_EVERY_SECONDS
        if "val/cer" in report.metrics or (due and report.metrics):
            _messages.print(f"{name}  {line}")
            printed_at[name] = time.monotonic()
        if report.status != "running":
            progress.remove_task(bars.pop(name))

    with Progress(
        *columns,
        text,
        console=_messages,
        transient=True,
        refresh_per_second=2,
        disable=not _messages.is_terminal,
    ) as progress:
        yield watch


def _progress_line(report: Report, config: Config) -> str:
    formats = {
        "train/loss": "loss {:.3g}",
        "train/samples_per_second": "{:,.0f} samples/s",
        "train/data_wait_share": "data wait {:.0%}",
    } | {f"val/{name}": form for name, form in _score_formats(config).items()}
    shown = (form.format(report.metrics[k]) for k, form in formats.items() if k in report.metrics)
    count = [f"on {report.metrics['val/samples']:,.0f}"] if "val/samples" in report.metrics else []
    return "  ".join([f"step {report.step}/{report.steps}", *shown, *count])


def _score_formats(config: Config) -> dict[str, str]:
    formats = {"accuracy": "exact {:.1%}", "cer": "CER {:.1%}"}
    return formats if config.model.tokenizer == "characters" else formats | {"bleu": "BLEU {:.3f}"}


def figures(values: dict[str, Any]) -> str:
    return "\n".join(f"{name:<20}{_short(value)}" for name, value in values.items())


def describe_run(result: RunResult, config: Config) -> list[str]:
    lines = [f"Finished after {result.step:,} steps."]
    if result.status == "diverged":
        lines = [f"Diverged at step {result.step:,}: {result.reason}. Try a lower optim.lr."]
    return lines + _describe_best(result, config)


def describe_search(result: SearchResult, config: Config) -> list[str | Table]:
    keys = list(result.trials[0].params)
    scores = list(dict.fromkeys([result.metric, "accuracy"]))
    table = Table("rank", "trial", *keys, *scores, "step", "status", box=SIMPLE_HEAD)
    for rank, trial in enumerate(result.trials, start=1):
        ranked = trial.status in ("finished", "pruned")
        table.add_row(
            str(rank) if ranked else "",
            trial.name,
            *(_short(trial.params[key]) for key in keys),
            *(f"{trial.metrics[name]:.4f}" if ranked else "" for name in scores),
            str(trial.step),
            trial.status if ranked else f"{trial.status}: {trial.reason}",
        )
    return [table, *(_describe_best(result.best, config) if result.best else ())]


def describe_starter(written: dict[Path, bool], folder: Path) -> list[str]:
    lines = [f"Wrote {f}" if new else f"Kept  {f}, which exists" for f, new in written.items()]
    quickstart = shlex.quote(str(folder / "experiments" / "quickstart.yaml"))
    return [*lines, f"Try it: {_program()} train {quickstart}"]


def _describe_best(result: RunResult, config: Config) -> list[str]:
    if not (best := result.best_checkpoint):
        return []
    scores = (form.format(result.metrics[k]) for k, form in _score_formats(config).items())
    return [
        f"Best on the validation data: {', '.join(scores)}.",
        f"Read with it:  {_program()} predict {shlex.quote(_near(best))} IMAGES",
    ]


def describe_records(
    best: RunResult | None, seconds: dict[str, float], config: Config, summary: str | None = None
) -> list[str]:
    """What is known only once MLflow has everything."""
    from raytrain_ocr.uris import redact

    lines = [f"MLflow model:  {best.model_uri}"] if best and best.model_uri else []
    storage = "" if config.storage == "runs" else f" --storage {shlex.quote(config.storage)}"
    mlflow = redact(config.tracking.uri) if config.tracking.uri else f"{_program()} ui{storage}"
    lines.append(f"Open MLflow:   {mlflow}")
    lines += [f"Summary:       {_near(summary)}"] if summary else []
    total = sum(seconds.values())
    phases = (f"{k.replace('_', '-')} {v:,.1f} s ({v / total:.0%})" for k, v in seconds.items())
    return [*lines, f"Took {total:,.1f} s:  {', '.join(phases)}."]


def _near(path: str) -> str:
    return path.removeprefix(os.getcwd() + os.sep)


def _program() -> str:
    """As the user can type it: after `make demo`, the environment is not activated."""
    script = os.path.join(os.path.dirname(sys.executable), "raytrain-ocr")
    return "raytrain-ocr" if shutil.which("raytrain-ocr") == script else os.path.relpath(script)


def _short(value: Any) -> str:
    return f"{value:.4g}" if isinstance(value, float) and abs(value) < 1e4 else str(value)


def _finite(value: Any) -> Any:
    """JSON has no NaN."""
    if isinstance(value, dict):
        return {key: _finite(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_finite(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value
