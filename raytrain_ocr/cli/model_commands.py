"""The commands that use a trained model: `eval`, `predict` and `export`."""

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
            scores = reader.evaluate(data, protocol, intervals=True, report=report, watch=watch)
        scores |= {"protocol": protocol, "checkpoint": reader.checkpoint}
        scores |= {"report": report} if report else {}
        out.result(scores, prediction_output.score_lines(scores))


@app.command()
def predict(
    checkpoint: Model,
    images: Annotated[list[str], typer.Argument(help="Images, folders of them, or .npy arrays.")],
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
        from raytrain_ocr.inference.inputs import image_files
        from raytrain_ocr.inference.reader import Reader, first_few

        files = image_files(images)
        settings = {"model.beam": beam, "data.lexicon": lexicon}
        reader = Reader(checkpoint, [f"{key}={value}" for key, value in settings.items() if value])
        with prediction_output.progress() as watch:
            rows = prediction_output.prediction_rows(files, reader.read_each(files, watch))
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
