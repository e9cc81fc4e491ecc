"""The `export` command."""

from typing import Annotated

import typer

from raytrain_ocr.cli import output
from raytrain_ocr.cli.arguments import CheckpointPath, Json, Overrides

app = typer.Typer()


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
