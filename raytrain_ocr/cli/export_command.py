"""The `export` command."""

from typing import Annotated, Any, Literal

import typer
from rich.table import Table

from raytrain_ocr.cli import output
from raytrain_ocr.cli.arguments import CheckpointPath, Json, Overrides, Plugins

app = typer.Typer()


@app.command()
def export(
    checkpoint: CheckpointPath,
    file: Annotated[str, typer.Argument(metavar="OUT", help="A new file, such as model.onnx.")],
    overrides: Overrides = None,
    format: Annotated[
        Literal["raytrain", "paddleocr"],
        typer.Option(help="raytrain for this package, or paddleocr for RapidOCR and PaddleOCR."),
    ] = "raytrain",
    int8: Annotated[
        bool, typer.Option("--int8", help="Quantise, and report the cost on the validation data.")
    ] = False,
    data: Annotated[
        str | None,
        typer.Option(help="Labelled lines to score and calibrate on, instead of the run's own."),
    ] = None,
    max_loss: Annotated[
        float, typer.Option(help="By how much --int8 may lower the accuracy or raise the CER.")
    ] = 0.01,
    fingerprints: Annotated[
        bool, typer.Option(help="Store hashes of the training images, so that eval warns of them.")
    ] = True,
    replace: Annotated[bool, typer.Option("--replace", help="Replace OUT if it exists.")] = False,
    plugins: Plugins = None,
    as_json: Json = False,
) -> None:
    """Export a model as one ONNX file, and check its outputs against the checkpoint."""
    with output.command(as_json) as out:
        from raytrain_ocr.exporting.export import export

        options: dict[str, Any] = {
            "format": format,
            "int8": int8,
            "data": data,
            "max_loss": max_loss,
            "fingerprints": fingerprints,
        }
        written = export(checkpoint, file, overrides or (), replace, **options)
        out.result(written, _describe(written))


def _describe(written: dict[str, Any]) -> list[str | Table]:
    trial, scores = written.get("int8"), written.get("validation")
    parts: list[str | Table] = [
        f"Wrote {written['file']} ({written['bytes'] / 1e6:.1f} MB). In "
        f"{len(written['checked_shapes'])} test batches, the float32 network's outputs were within "
        f"{written['largest_difference']:.1g} of {written['checkpoint']}."
    ]
    if "dictionary" in written:
        parts.append(f"Wrote {written['dictionary']}, for programs that take a dictionary file.")
    if "settings" in written:
        parts.append(f"Wrote {written['settings']}, which PaddleOCR needs beside it.")
    if scores:
        rows = {"float32": trial["before"] if trial else scores}
        rows |= {f"{trial['method']} int8": scores} if trial else {}
        parts.append(_table(rows, scores["samples"]))
    if trial:
        parts.append(f"On this machine, int8 runs at {trial['speedup']:.2f} times the speed.")
    if written.get("calibration") == "fitted":
        parts.append("The confidence is calibrated on these lines.")
    return parts


def _table(rows: dict[str, dict[str, float]], lines: int) -> Table:
    table = Table(f"{lines:,} lines", "accuracy", "CER", "MB", "lines per CPU second", box=None)
    for name, row in rows.items():
        rates = (f"{row[rate]:.2%}" for rate in ("accuracy", "cer"))
        table.add_row(
            name, *rates, f"{row['bytes'] / 1e6:.1f}", f"{row['lines_per_cpu_second']:,.1f}"
        )
    return table
