"""What `eval` and `predict` print."""

import csv
import io
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TimeRemainingColumn

from raytrain_ocr.cli.output import LINE_EVERY_SECONDS, format_fields
from raytrain_ocr.spreadsheets import escape_cell


@contextmanager
def progress() -> Iterator[Callable[[int, int], None]]:
    """Yields a callback that shows progress: a bar on a terminal, or else a line at intervals."""
    console, printed_at = Console(stderr=True), time.monotonic()

    def watch(done: int, total: int) -> None:
        nonlocal printed_at
        bar.start()  # It starts here, so that it appears after the messages of the set-up.
        bar.update(task, completed=done, total=total)
        if not console.is_terminal and time.monotonic() - printed_at > LINE_EVERY_SECONDS:
            console.print(f"Read {done:,} of {total:,} images.")
            printed_at = time.monotonic()

    columns = "Predicting", BarColumn(), MofNCompleteColumn(), TimeRemainingColumn()
    bar = Progress(*columns, console=console, transient=True, disable=not console.is_terminal)
    task = bar.add_task("")
    try:
        yield watch
    finally:
        if bar.live.is_started:
            bar.stop()


def score_lines(scores: dict[str, Any]) -> list[str]:
    """Returns one line for each score, with its confidence interval if it has one."""
    notes = {
        name: f"95% interval {low:.4g} to {high:.4g}"
        for name, (low, high) in scores["intervals"].items()
    }
    return [
        f"{format_fields({name: value}):<29} {notes.get(name, '')}".rstrip()
        for name, value in scores.items()
        if name != "intervals"
    ]


def prediction_rows(files: list[str], predictions: list[Any]) -> list[dict[str, Any]]:
    """Returns one row for each image. `error` and `warning` are present only if they are set."""
    from raytrain_ocr.inference.inputs import printable

    return [
        {"image": printable(file), "text": found.text, "confidence": found.confidence}
        | {key: message for key in ("error", "warning") if (message := getattr(found, key))}
        for file, found in zip(files, predictions, strict=True)
    ]


def as_csv(rows: list[dict[str, Any]]) -> str:
    """Returns the rows as CSV, escaped so that a spreadsheet runs no cell as a formula."""
    file = io.StringIO()
    writer = csv.writer(file, quoting=csv.QUOTE_NONNUMERIC, lineterminator="\n")
    writer.writerow(["image", "text", "confidence"])
    for row in rows:
        writer.writerow(
            [escape_cell(row["image"]), escape_cell(row["text"]), round(row["confidence"], 4)]
        )
    text = file.getvalue().removesuffix("\n")
    return text if text.isascii() else "\ufeff" + text  # Excel needs the BOM to detect UTF-8.
