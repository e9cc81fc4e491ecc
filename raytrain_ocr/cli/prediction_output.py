"""What `eval` and `data suspects` print, and the progress of any prediction."""

import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from rich.box import SIMPLE_HEAD
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TimeRemainingColumn
from rich.table import Column, Table

from raytrain_ocr.cli.output import LINE_EVERY_SECONDS, format_fields, messages

SUSPECTS_PRINTED = 20
_NOTES = {
    "calibration_error": "the mean gap between confidence and accuracy",
    "accepted_share": "of the lines can be accepted unseen, within --max-error at 95% confidence",
    "lines_needed": "or more labelled lines could show a threshold; these are too few",
    "model_labelled": "labels that a model made, and no person has checked",
    "accepted_from": "the lowest confidence that is accepted",
}


@contextmanager
def progress() -> Iterator[Callable[[int, int], None]]:
    """Yields a callback that shows progress: a bar on a terminal, or else a line at intervals."""
    printed_at = time.monotonic()

    def watch(done: int, total: int) -> None:
        nonlocal printed_at
        bar.start()  # It starts here, so that it appears after the messages of the set-up.
        bar.update(task, completed=done, total=total or None)
        if not messages.is_terminal and time.monotonic() - printed_at > LINE_EVERY_SECONDS:
            messages.print(f"Read {done:,}{f' of {total:,}' * bool(total)} images.")
            printed_at = time.monotonic()

    columns = "Predicting", BarColumn(), MofNCompleteColumn(), TimeRemainingColumn()
    bar = Progress(
        *columns,
        console=messages,
        transient=True,
        redirect_stdout=False,
        disable=not messages.is_terminal,
    )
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
    notes |= {name: note for name, note in _NOTES.items() if name in scores}
    return [
        f"{format_fields({name: value}):<29} {notes.get(name, '')}".rstrip()
        for name, value in scores.items()
        if name != "intervals"
    ]


def describe_suspects(suspects: Sequence[Any], judged: int, page: str) -> list[str | Table]:
    names = ("score", "image", "label", "the model reads")
    table = Table(*(Column(name, overflow="fold") for name in names), box=SIMPLE_HEAD)
    for suspect in suspects[:SUSPECTS_PRINTED]:
        table.add_row(f"{suspect.score:.1f}", suspect.image, suspect.label, suspect.prediction)
    summary = f"A model reads {len(suspects):,} of {judged:,} lines differently from their labels."
    if not suspects:
        return [summary]
    return [
        table,
        summary,
        f"Check them in a browser:  {page}",
        "Then give the file that the page saves as data.corrections.",
    ]
