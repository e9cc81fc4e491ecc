"""What `eval` and `predict` print."""

import csv
import io
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TimeRemainingColumn

from raytrain_ocr.cli.output import LINE_EVERY_SECONDS, figures
from raytrain_ocr.spreadsheets import escape_cell


@contextmanager
def progress() -> Iterator[Callable[[int, int], None]]:
    """A bar on a terminal; elsewhere, a line now and then."""
    console, printed_at = Console(stderr=True), time.monotonic()

    def watch(done: int, total: int) -> None:
        nonlocal printed_at
        bar.start()  # Only now, so that it does not stand among the messages that come first.
        bar.update(task, completed=done, total=total)
        if not console.is_terminal and time.monotonic() - printed_at > LINE_EVERY_SECONDS:
            console.print(f"Read {done:,} of {total:,} images.")
            printed_at = time.monotonic()

    columns = "Reading", BarColumn(), MofNCompleteColumn(), TimeRemainingColumn()
    bar = Progress(*columns, console=console, transient=True, disable=not console.is_terminal)
    task = bar.add_task("")
    try:
        yield watch
    finally:
        if bar.live.is_started:
            bar.stop()


def score_lines(scores: dict[str, Any]) -> list[str]:
    notes = {
        name: f"95% interval {low:.4g} to {high:.4g}"
        for name, (low, high) in scores["intervals"].items()
    }
    return [
        f"{figures({name: value}):<29} {notes.get(name, '')}".rstrip()
        for name, value in scores.items()
        if name != "intervals"
    ]


def prediction_rows(files: list[str], readings: list[Any]) -> list[dict[str, Any]]:
    """Only a row that has an error or a warning has that key."""
    from raytrain_ocr.inference.inputs import printable

    return [
        {"image": printable(file), "text": found.text, "confidence": found.confidence}
        | {key: message for key in ("error", "warning") if (message := getattr(found, key))}
        for file, found in zip(files, readings, strict=True)
    ]


def as_csv(rows: list[dict[str, Any]]) -> str:
    file = io.StringIO()
    writer = csv.writer(file, quoting=csv.QUOTE_NONNUMERIC, lineterminator="\n")
    writer.writerow(["image", "text", "confidence"])
    for row in rows:
        writer.writerow(
            [escape_cell(row["image"]), escape_cell(row["text"]), round(row["confidence"], 4)]
        )
    text = file.getvalue().removesuffix("\n")
    return text if text.isascii() else "\ufeff" + text  # Without the mark, Excel misreads UTF-8.
