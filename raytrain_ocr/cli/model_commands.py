"""The commands that use a trained model: `eval`, `predict`, `label` and `export`."""

import logging
from typing import Annotated

import typer

from raytrain_ocr.cli import output, prediction_output
from raytrain_ocr.cli.arguments import CheckpointPath, Data, Json, Overrides
from raytrain_ocr.errors import InputError

log = logging.getLogger(__name__)

app = typer.Typer()

Model = Annotated[
    str,
    typer.Argument(
        help="A checkpoint, the folder of a run or search, an MLflow run id, an ONNX file, or a "
        "pretrained model such as ppocrv6-small or hf://ORG/NAME."
    ),
]


@app.command("eval")
def evaluate(
    checkpoint: Model,
    data: Data,
    overrides: Overrides = None,
    report: Annotated[
        str | None, typer.Option(metavar="FILE.html", help="Write an HTML report of the errors.")
    ] = None,
    results: Annotated[
        str | None,
        typer.Option(metavar="FILE.csv", help="Write every sample's result, as .csv or .jsonl."),
    ] = None,
    protocol: Annotated[
        str,
        typer.Option(
            help="How to compare texts: strict, paddleocr (ignores spaces), openocr (also ignores "
            "case), or alphanumeric (also ignores everything but a-z and 0-9)."
        ),
    ] = "strict",
    as_json: Json = False,
) -> None:
    """Evaluate a model, with confidence intervals. By default, case and spaces count."""
    with output.command(as_json) as out:
        from raytrain_ocr import Reader

        reader = Reader(checkpoint, overrides or ())
        with prediction_output.progress() as watch:
            scores = reader.evaluate(
                data, protocol, intervals=True, report=report, watch=watch, results=results
            )
        scores |= {"protocol": protocol, "checkpoint": reader.checkpoint}
        scores |= {key: file for key, file in [("report", report), ("results", results)] if file}
        out.result(scores, prediction_output.score_lines(scores))


@app.command()
def predict(
    checkpoint: Model,
    images: Annotated[
        list[str],
        typer.Argument(
            help="Images, folders of them, .npy arrays, a list of images, or annotated pages."
        ),
    ],
    beam: Annotated[int | None, typer.Option(help="Beam width; 1 is the fastest.")] = None,
    lexicon: Annotated[
        str | None, typer.Option(metavar="FILE", help="Predict only these words (CTC only).")
    ] = None,
    as_csv: Annotated[
        bool, typer.Option("--csv", help="Print CSV that is safe to open in a spreadsheet.")
    ] = False,
    as_json: Json = False,
) -> None:
    """Predict the text in images. Prints the file, text and confidence, separated by tabs."""
    with output.command(as_json) as out:
        if as_csv and as_json:
            raise InputError("Give --csv or --json, not both.")
        from raytrain_ocr.inference.inputs import open_images
        from raytrain_ocr.inference.reader import Reader, first_few

        settings = {"model.beam": beam, "data.lexicon": lexicon}
        reader = Reader(checkpoint, [f"{key}={value}" for key, value in settings.items() if value])
        with (
            open_images(images, reader.config.data) as (names, inputs),
            prediction_output.progress() as watch,
        ):
            found = reader.read_each(inputs, lambda done, _: watch(done, len(names)))
        rows = prediction_output.prediction_rows(names, found)
        if predicted := [row for row in rows if "error" not in row]:
            log.info(f"Read {len(predicted):,} of {len(rows):,} images with {reader.checkpoint}.")
        lines = ["{image}\t{text}\t{confidence:.3f}".format(**row) for row in predicted]
        out.result(
            {"predictions": rows, "checkpoint": reader.checkpoint},
            [prediction_output.as_csv(predicted)] if as_csv else lines,
        )
        if errors := [row["error"] for row in rows if "error" in row]:
            raise InputError(first_few(errors))


@app.command()
def label(
    checkpoint: Model,
    images: Annotated[
        str, typer.Argument(help="A folder of images, a list of them, or annotated pages.")
    ],
    folder: Annotated[str, typer.Argument(metavar="OUT", help="The folder to create.")],
    overrides: Overrides = None,
    pick: Annotated[
        int | None,
        typer.Option(min=1, max=5000, metavar="N", help="Label only the N most useful lines."),
    ] = None,
    as_json: Json = False,
) -> None:
    """Label images with a model, and write a page on which to check and correct the labels."""
    with output.command(as_json) as out:
        from raytrain_ocr import Reader
        from raytrain_ocr.labelling.prelabel import prelabel
        from raytrain_ocr.location import Location

        reader = Reader(checkpoint, overrides or ())
        with prediction_output.progress() as watch:
            done = prelabel(reader, images, Location.of(folder), pick, watch)
        summary = [
            f"Labelled {done.labelled:,} of {done.images:,} images with {reader.checkpoint}.",
            f"The model's labels:  {done.labels}",
            f"Check {done.to_review:,} of them in a browser:  {done.page}",
            "Then add the file that the page saves to data.train.",
        ]
        out.result(done._asdict() | {"checkpoint": reader.checkpoint}, summary)


@app.command()
def export(
    checkpoint: CheckpointPath,
    file: Annotated[str, typer.Argument(metavar="OUT", help="A new file, such as model.onnx.")],
    overrides: Overrides = None,
    replace: Annotated[bool, typer.Option("--replace", help="Replace OUT if it exists.")] = False,
    as_json: Json = False,
) -> None:
    """Export a model as one ONNX file, and check its outputs against the checkpoint."""
    with output.command(as_json) as out:
        from raytrain_ocr.inference.onnx.export import export

        written = export(checkpoint, file, overrides or (), replace)
        summary = (
            f"Wrote {file} ({written['bytes'] / 1e6:.1f} MB). In {len(written['checked_shapes'])} "
            f"test batches, its outputs were within {written['largest_difference']:.1g} of "
            f"{written['checkpoint']}."
        )
        out.result(written, [summary])
