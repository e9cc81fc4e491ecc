"""Commands that use a trained model."""

from typing import Annotated

import typer

from raytrain_ocr.cli import output
from raytrain_ocr.cli.arguments import CheckpointPath, Data, Json, Overrides

app = typer.Typer()


@app.command("eval")
def evaluate(
    checkpoint: CheckpointPath,
    data: Data,
    overrides: Overrides = None,
    as_json: Json = False,
) -> None:
    """Score a checkpoint strictly: case and spaces count."""
    with output.command(as_json) as out:
        from raytrain_ocr import Reader

        scores = Reader(checkpoint, overrides or ()).evaluate(data)
        out.result(scores, [output.figures(scores)])


@app.command()
def predict(
    checkpoint: CheckpointPath,
    images: Annotated[list[str], typer.Argument(help="Images, or folders of them.")],
    beam: Annotated[int | None, typer.Option(help="Beam width, for a ViT.")] = None,
    as_json: Json = False,
) -> None:
    """Read images. Prints the file, the text and its confidence, separated by tabs."""
    with output.command(as_json) as out:
        from raytrain_ocr.inference.reader import Reader, image_files

        files = image_files(images)
        read = Reader(checkpoint, [f"model.beam={beam}"] if beam else []).read(files)
        rows = [{"image": file, **found._asdict()} for file, found in zip(files, read, strict=True)]
        lines = ["{image}\t{text}\t{confidence:.3f}".format(**row) for row in rows]
        out.result({"predictions": rows}, lines)
