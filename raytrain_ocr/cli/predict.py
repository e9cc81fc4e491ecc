"""The command `predict`, which prints each result as it comes."""

import json
import os
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from typing import TYPE_CHECKING, Annotated

import typer

import raytrain_ocr
from raytrain_ocr.api import result_rows
from raytrain_ocr.cli import output
from raytrain_ocr.cli.arguments import Cluster, Json, Model, Plugins
from raytrain_ocr.cli.output import Output
from raytrain_ocr.errors import InputError
from raytrain_ocr.runtime.progress import Bar

if TYPE_CHECKING:
    from raytrain_ocr.api.prediction import Predicted
    from raytrain_ocr.inference.prediction import ImageResult

app = typer.Typer()

Printer = Callable[[str, "ImageResult"], None]


@app.command()
def predict(
    checkpoint: Model,
    arguments: Annotated[
        list[str],
        typer.Argument(
            metavar="IMAGES...",
            help="Images, folders of them, .npy arrays, a list of images, or annotated pages. "
            "KEY=VALUE overrides, such as data.root=images, may follow.",
        ),
    ],
    beam: Annotated[int | None, typer.Option(help="Beam width; 1 is the fastest.")] = None,
    lexicon: Annotated[
        str | None, typer.Option(metavar="FILE", help="Predict only these words (CTC only).")
    ] = None,
    characters: Annotated[
        bool,
        typer.Option("--characters", help="Give each word and character a confidence and a box."),
    ] = False,
    as_csv: Annotated[
        bool, typer.Option("--csv", help="Print CSV that is safe to open in a spreadsheet.")
    ] = False,
    folder: Annotated[
        str | None,
        typer.Option(
            "--out", metavar="FOLDER", help="Write Parquet to this folder. Repeat it to resume."
        ),
    ] = None,
    cluster: Cluster = None,
    alto: Annotated[
        str | None, typer.Option(metavar="FOLDER", help="Write the pages as ALTO, with their text.")
    ] = None,
    page_xml: Annotated[
        str | None, typer.Option(metavar="FOLDER", help="Write the pages as PAGE XML.")
    ] = None,
    plugins: Plugins = None,
    as_json: Json = False,
) -> None:
    """Predict the text in images. Prints the file, text and confidence, separated by tabs."""
    with output.command(as_json) as out:
        if as_csv and (as_json or folder):
            raise InputError(f"Give --csv or {'--json' if as_json else '--out'}, not both.")
        settings = {"model.beam": beam, "data.lexicon": lexicon}
        overrides = [f"{key}={value}" for key, value in settings.items() if value]
        overrides += filter(_is_override, arguments)
        if not (images := [path for path in arguments if not _is_override(path)]):
            raise InputError("Give at least one image, folder or list.")
        printing = _printing_json if as_json else _printing_csv if as_csv else _printing_rows
        # On a terminal the results show the progress, and a bar would be drawn between them.
        is_streaming = out.stdout.isatty() and not (folder or as_csv)
        with printing(out) as show, Bar("Reading") if is_streaming else nullcontext():
            result = raytrain_ocr.predict(
                checkpoint,
                images,
                overrides,
                characters=characters,
                alto=alto,
                page_xml=page_xml,
                out=folder,
                cluster=cluster,
                on_result=show,
            )
        if folder:
            _print_summary(out, result)
        if result.unreadable:
            raise InputError(result.errors)


def _is_override(argument: str) -> bool:
    key = re.match(r"(\w+)[\w.]*=", argument)
    sections = raytrain_ocr.Config.model_fields
    return key is not None and key[1] in sections and not os.path.exists(argument)


@contextmanager
def _printing_rows(out: Output) -> Iterator[Printer]:
    def show(checkpoint: str, result: "ImageResult") -> None:
        for image, text, confidence, *place in result_rows.rows_of(result):
            cells = (image, text, f"{confidence:.3f}", *("" if n is None else n for n in place))
            out.text("\t".join(map(str, cells)))

    yield show


@contextmanager
def _printing_json(out: Output) -> Iterator[Printer]:
    """Prints one object, on one line, piece by piece. If interrupted, it stays unclosed."""
    has_begun = False

    def show(checkpoint: str, result: "ImageResult") -> None:
        nonlocal has_begun
        opening = f'{{"checkpoint": {json.dumps(checkpoint, ensure_ascii=False)}, "predictions": ['
        record = json.dumps(result.record(), ensure_ascii=False)
        print(", " if has_begun else opening, record, sep="", end="", file=out.stdout, flush=True)
        has_begun = True

    yield show
    if has_begun:
        print("]}", file=out.stdout, flush=True)


@contextmanager
def _printing_csv(out: Output) -> Iterator[Printer]:
    """The rows wait until the end, because any of them may need a byte-order mark at the start."""
    results: list[ImageResult] = []
    try:
        yield lambda _, result: results.append(result)
    finally:
        if results:
            out.text(result_rows.as_csv(results))


def _print_summary(out: Output, result: "Predicted") -> None:
    keys = ("checkpoint", "out", "images", "resumed", "unreadable", "warnings")
    out.json({key: getattr(result, key) for key in keys})
    read = result.images - result.unreadable
    out.text(f"Read {read:,} of {result.images:,} images with {result.checkpoint}.")
    if result.warnings:
        out.text(f"Rows that have a warning: {result.warnings:,}.")
    out.text(f"The results, as Parquet:  {result.out}")
