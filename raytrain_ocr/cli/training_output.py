"""What `init`, `train` and `tune` print."""

from __future__ import annotations

import os
import shlex
import shutil
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING

from rich.box import SIMPLE_HEAD
from rich.progress import BarColumn, Progress, TaskID, TextColumn, TimeRemainingColumn
from rich.table import Table

from raytrain_ocr.cli.output import LINE_EVERY_SECONDS, format_value, messages

if TYPE_CHECKING:
    from raytrain_ocr.config import Config
    from raytrain_ocr.orchestration.search.result import SearchResult
    from raytrain_ocr.orchestration.tracking.results import RunResult
    from raytrain_ocr.training.report import Report


@contextmanager
def live_progress(config: Config) -> Iterator[Callable[[str, Report], None]]:
    """Yields a callback that shows progress: a bar for each trial on a terminal, or else lines."""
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
        due = not messages.is_terminal and time.monotonic() - printed_at[name] > LINE_EVERY_SECONDS
        if "val/cer" in report.metrics or (due and report.metrics):
            messages.print(f"{name}  {line}")
            printed_at[name] = time.monotonic()
        if report.status != "running":
            progress.remove_task(bars.pop(name))

    with Progress(
        *columns,
        text,
        console=messages,
        transient=True,
        refresh_per_second=2,
        disable=not messages.is_terminal,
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
    is_text = config.model.tokenizer == "characters" and config.train.metric != "bleu"
    return formats if is_text else formats | {"bleu": "BLEU {:.3f}"}


def describe_run(result: RunResult, config: Config) -> list[str]:
    because = f": {result.reason}" if result.reason else ""
    lines = [f"Finished after {result.step:,} steps{because}."]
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
            *(format_value(trial.params[key]) for key in keys),
            *(f"{trial.metrics[name]:.4f}" if ranked else "" for name in scores),
            str(trial.step),
            trial.status if ranked else f"{trial.status}: {trial.reason}",
        )
    return [table, *result.notes(), *(_describe_best(result.best, config) if result.best else ())]


def describe_continuation(result: SearchResult) -> list[str]:
    if not result.continue_command:
        return []
    command = result.continue_command.replace("raytrain-ocr", _program(), 1)
    return ["To train the winner further, from its weights:", command]


def describe_starter(written: dict[Path, bool], folder: Path) -> list[str]:
    lines = [f"Wrote {f}" if new else f"Kept  {f}, which exists" for f, new in written.items()]
    quickstart = shlex.quote(str(folder / "experiments" / "quickstart.yaml"))
    return [*lines, f"Try it: {_program()} train {quickstart}"]


def _describe_best(result: RunResult, config: Config) -> list[str]:
    if not (best := result.best_checkpoint):
        return []

    def scores(metrics: dict[str, float]) -> str:
        return ", ".join(form.format(metrics[k]) for k, form in _score_formats(config).items())

    lines = [f"Best on the validation data: {scores(result.metrics)}."]
    if result.base_metrics == result.metrics:
        lines.append("That is the base, unchanged: no checkpoint of this run has beaten it.")
    elif result.base_metrics:
        lines.append(f"The base, before training:   {scores(result.base_metrics)}.")
    return [
        *lines,
        f"Predict with:  {_program()} predict {shlex.quote(_relative_to_cwd(best))} IMAGES",
    ]


def describe_records(
    best: RunResult | None, seconds: dict[str, float], config: Config, summary: str | None = None
) -> list[str]:
    """Returns the last lines of the output, which are known only after MLflow has every event."""
    from raytrain_ocr.files.location import Location
    from raytrain_ocr.files.uris import redact
    from raytrain_ocr.orchestration.tracking.destination import with_destination

    folder = Location.of(summary).parent if summary else Location.of(config.storage) / config.name
    config = with_destination(config, folder)
    lines = [f"MLflow model:  {best.model_uri}"] if best and best.model_uri else []
    storage = "" if config.storage == "runs" else f" --storage {shlex.quote(config.storage)}"
    mlflow = redact(config.tracking.uri) if config.tracking.uri else f"{_program()} ui{storage}"
    lines.append(f"Open MLflow:   {mlflow}")
    lines += [f"Summary:       {_relative_to_cwd(summary)}"] if summary else []
    total = sum(seconds.values())
    phases = (f"{k.replace('_', '-')} {v:,.1f} s ({v / total:.0%})" for k, v in seconds.items())
    return [*lines, f"Took {total:,.1f} s:  {', '.join(phases)}."]


def _relative_to_cwd(path: str) -> str:
    return path.removeprefix(os.getcwd() + os.sep)


def _program() -> str:
    """Returns this program's name, or its path if its environment is not activated."""
    script = os.path.join(os.path.dirname(sys.executable), "raytrain-ocr")
    return "raytrain-ocr" if shutil.which("raytrain-ocr") == script else os.path.relpath(script)
