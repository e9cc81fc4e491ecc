"""The commands for stored runs: `runs`, `runs rm` and `runs clean`."""

import re
import sys
import time
from collections.abc import Callable
from dataclasses import asdict
from functools import partial
from typing import TYPE_CHECKING, Annotated

import typer
from rich.filesize import decimal

import raytrain_ocr
from raytrain_ocr.cli import output
from raytrain_ocr.cli.arguments import Json, Storage, TrackingUri
from raytrain_ocr.errors import InputError

if TYPE_CHECKING:
    from raytrain_ocr.orchestration.managing.deletions import Removal
    from raytrain_ocr.orchestration.managing.listing import StoredRun

app = typer.Typer()

Yes = Annotated[bool, typer.Option("--yes", "-y", help="Delete without asking.")]
_UNITS = (("d", 86400), ("h", 3600), ("min", 60), ("s", 1))


@app.callback(invoke_without_command=True)
def runs(
    context: typer.Context,
    storage: Storage = None,
    as_json: Json = False,
    yes: Annotated[bool, typer.Option("--yes", "-y", hidden=True)] = False,
) -> None:
    """List the stored runs and searches, remove one, or free space."""
    if context.invoked_subcommand:
        # These options may come before `rm` or `clean`, as well as after them.
        options = {"storage": storage, "as_json": as_json, "yes": yes}
        context.default_map = {context.invoked_subcommand: options}
        return
    with output.command(as_json) as out:
        listing = raytrain_ocr.list_runs(storage)
        out.json(asdict(listing))
        if not listing.runs:
            out.text(f"There are no runs in {listing.storage}.")
            return
        headings = ["name", "kind", "status", "step", "score", "age", "size", ""]
        out.text(*_columns([headings, *map(_row, listing.runs)], right={3, 5, 6}))
        out.text(f"{len(listing.runs):,} in {listing.storage}, with {decimal(listing.bytes)}.")


@app.command()
def rm(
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
    remove = partial(raytrain_ocr.remove_run, name, storage, keep_mlflow=keep_mlflow)
    _delete(remove, tracking_uri, yes, as_json)


@app.command()
def clean(
    storage: Storage = None,
    yes: Yes = False,
    tracking_uri: TrackingUri = None,
    as_json: Json = False,
) -> None:
    """Free unused packs, and the checkpoints of pruned trials."""
    _delete(partial(raytrain_ocr.clean_storage, storage), tracking_uri, yes, as_json)


def _delete(
    remove: Callable[..., "Removal"], tracking_uri: str | None, yes: bool, as_json: bool
) -> None:
    shown_notes: list[str] = []

    def confirm(removal: "Removal") -> bool:
        rows = [
            ["", decimal(item.bytes), item.what, output.relative_to_cwd(item.place)]
            for item in removal.items
        ]
        lines = [f"This will free {decimal(removal.bytes)}:", *_columns(rows, right={1})]
        # With --json, standard output may only hold the JSON object.
        file = sys.stderr if as_json else out.stdout
        print(*lines, *map(_printable, removal.notes), sep="\n", file=file, flush=True)
        shown_notes.extend(removal.notes)
        return yes or _ask()

    with output.command(as_json) as out:
        removal = remove(confirm=confirm, tracking_uri=tracking_uri)
        out.json(asdict(removal))
        out.text(*(_printable(note) for note in removal.notes if note not in shown_notes))
        summary = f"Freed {decimal(removal.bytes)}." if removal.items else "Nothing to delete."
        out.text(summary if removal.done else "Nothing was deleted.")
    raise typer.Exit(0 if removal.done else 1)


def _ask() -> bool:
    if not sys.stdin.isatty():
        raise InputError("Nothing was deleted, because there is no terminal to ask on. Give --yes.")
    try:
        return typer.confirm("Delete?", err=True)
    except typer.Abort:
        return False


def _row(run: "StoredRun") -> list[str]:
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
