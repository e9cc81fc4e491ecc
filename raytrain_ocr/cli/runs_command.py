"""The commands `runs`, `runs rm` and `runs clean`."""

from __future__ import annotations

import os
import re
import sys
import time
from collections.abc import Callable
from dataclasses import asdict, dataclass
from typing import TYPE_CHECKING, Annotated

import typer
from rich.filesize import decimal

from raytrain_ocr.cli import output
from raytrain_ocr.cli.arguments import Json
from raytrain_ocr.errors import InputError

if TYPE_CHECKING:
    from raytrain_ocr.orchestration.managing.deletions import Confirm, Removal
    from raytrain_ocr.orchestration.managing.listing import Listing, StoredRun

app = typer.Typer()

Storage = Annotated[
    str | None, typer.Option(help="The folder or S3 prefix of the runs (default: runs).")
]
Yes = Annotated[bool, typer.Option("--yes", "-y", help="Delete without asking.")]
TrackingUri = Annotated[
    str | None, typer.Option(help="The run's tracking.uri with its password, if it has one.")
]
_UNITS = (("d", 86400), ("h", 3600), ("min", 60), ("s", 1))


@dataclass(frozen=True)
class _Options:
    """The options that may come before `rm` or `clean`, as well as after them."""

    storage: str | None
    as_json: bool
    yes: bool

    def updated(self, storage: str | None, as_json: bool, yes: bool) -> _Options:
        storage = self.storage if storage is None else storage
        return _Options(storage, as_json or self.as_json, yes or self.yes)


@app.callback(invoke_without_command=True)
def runs(
    context: typer.Context,
    storage: Storage = None,
    as_json: Json = False,
    yes: Annotated[bool, typer.Option("--yes", "-y", hidden=True)] = False,
) -> None:
    """List the stored runs and searches, remove one, or free space."""
    context.obj = _Options(storage, as_json, yes)
    if context.invoked_subcommand:
        return
    with output.command(as_json) as out:
        from raytrain_ocr import list_runs

        listing = list_runs(storage)
        out.result(asdict(listing), _describe_listing(listing))


@app.command()
def rm(
    context: typer.Context,
    name: Annotated[str, typer.Argument(help="A name that `runs` lists.")],
    storage: Storage = None,
    yes: Yes = False,
    tracking_uri: TrackingUri = None,
    keep_mlflow: Annotated[
        bool, typer.Option("--keep-mlflow", help="Remove only the folder, and leave MLflow alone.")
    ] = False,
    as_json: Json = False,
) -> None:
    """Remove a run or a search from its folder and from MLflow."""

    def remove(storage: str | None, confirm: Confirm) -> Removal:
        from raytrain_ocr import remove_run

        return remove_run(
            name, storage, confirm=confirm, tracking_uri=tracking_uri, keep_mlflow=keep_mlflow
        )

    _delete(context.obj.updated(storage, as_json, yes), remove)


@app.command()
def clean(
    context: typer.Context,
    storage: Storage = None,
    yes: Yes = False,
    tracking_uri: TrackingUri = None,
    as_json: Json = False,
) -> None:
    """Free unused packs, and the checkpoints of pruned trials."""

    def remove(storage: str | None, confirm: Confirm) -> Removal:
        from raytrain_ocr import clean_storage

        return clean_storage(storage, confirm=confirm, tracking_uri=tracking_uri)

    _delete(context.obj.updated(storage, as_json, yes), remove)


def _delete(options: _Options, remove: Callable[[str | None, Confirm], Removal]) -> None:
    shown_notes: list[str] = []

    def confirm(removal: Removal) -> bool:
        text = "\n".join(_describe_removal(removal))
        if options.as_json:  # Standard output may only hold the JSON object.
            output.messages.print(text)
        out.text([text])
        shown_notes.extend(removal.notes)
        return options.yes or _ask()

    with output.command(options.as_json) as out:
        removal = remove(options.storage, confirm)
        summary = f"Freed {decimal(removal.bytes)}." if removal.items else "Nothing to delete."
        notes = [_printable(note) for note in removal.notes if note not in shown_notes]
        out.result(asdict(removal), [*notes, summary if removal.done else "Nothing was deleted."])
    raise typer.Exit(not removal.done)


def _ask() -> bool:
    if not sys.stdin.isatty():
        raise InputError("Nothing was deleted, because there is no terminal to ask on. Give --yes.")
    try:
        return typer.confirm("Delete?", err=True)
    except typer.Abort:
        return False


def _describe_removal(removal: Removal) -> list[str]:
    here = os.getcwd() + os.sep
    rows = [
        ["", decimal(item.bytes), item.what, item.place.removeprefix(here)]
        for item in removal.items
    ]
    heading = f"This will free {decimal(removal.bytes)}:"
    return [heading, *_columns(rows, right={1}), *map(_printable, removal.notes)]


def _describe_listing(listing: Listing) -> list[str]:
    if not listing.runs:
        return [f"There are no runs in {listing.storage}."]
    rows = [["name", "kind", "status", "step", "score", "age", "size", ""]]
    rows += [_row(run) for run in listing.runs]
    total = f"{len(listing.runs):,} in {listing.storage}, with {decimal(listing.bytes)}."
    return ["\n".join([*_columns(rows, right={3, 5, 6}), total])]


def _row(run: StoredRun) -> list[str]:
    score = run.metrics.get(run.metric or "")
    return [
        run.name,
        run.kind if run.trials is None else f"search of {run.trials}",
        run.status,
        "" if run.metric is None else f"{run.step:,}",
        "" if score is None else f"{run.metric} {score:.4f}",
        "" if run.updated is None else _age(time.time() - run.updated),
        decimal(run.bytes),
        str(run.reason or "").partition("\n")[0][:200],
    ]


def _age(seconds: float) -> str:
    unit, length = next((each for each in _UNITS if seconds >= 2 * each[1]), _UNITS[-1])
    return f"{max(seconds, 0) // length:.0f} {unit}"


def _columns(rows: list[list[str]], right: set[int]) -> list[str]:
    """Aligns the cells. A table of Rich would cut names short, and take seconds for many runs."""
    from rich.cells import cell_len

    rows = [[_printable(cell) for cell in row] for row in rows]
    widths = [max(map(cell_len, column)) for column in zip(*rows, strict=True)]

    def padded(index: int, cell: str) -> str:
        gap = " " * (widths[index] - cell_len(cell))
        return gap + cell if index in right else cell + gap

    return ["  ".join(padded(*each) for each in enumerate(row)).rstrip() for row in rows]


def _printable(text: str) -> str:
    """A file's name may hold control characters, which a terminal would obey."""
    return re.sub(r"[\x00-\x1f\x7f-\x9f]", lambda found: ascii(found[0])[1:-1], text)
