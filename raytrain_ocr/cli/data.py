"""The commands `data check`, `preview`, `suspects`, `pack` and `synth`."""

from typing import Annotated

import typer

import raytrain_ocr
from raytrain_ocr.cli import output
from raytrain_ocr.cli.arguments import Data, Json, NewFolder, Overrides, Plugins, config_for
from raytrain_ocr.errors import InputError

app = typer.Typer(
    help="Check, preview, pack or generate data, or find wrong labels.", no_args_is_help=True
)

ConfigFile = Annotated[
    str | None, typer.Option("--config", help="A YAML config with model and data settings.")
]
SUSPECTS_PRINTED = 20


@app.command()
def check(
    data: Data,
    overrides: Overrides = None,
    file: ConfigFile = None,
    plugins: Plugins = None,
    as_json: Json = False,
) -> None:
    """Count and list the samples that training would skip."""
    with output.command(as_json) as out:
        config = config_for("data check", file, overrides, data)
        found = raytrain_ocr.check_data(data, config)
        out.json({key: value for key, value in vars(found).items() if key != "text"})
        out.text(found.text)
        if not found.usable:
            raise InputError("No sample is usable.")


@app.command()
def preview(
    data: Data,
    overrides: Overrides = None,
    file: ConfigFile = None,
    picture: Annotated[str, typer.Option("--out", help="The PNG file to write.")] = "preview.png",
    count: Annotated[int, typer.Option(help="The number of samples, up to 500.")] = 48,
    plugins: Plugins = None,
) -> None:
    """Draw a grid of samples exactly as the model sees them in training."""
    with output.command() as out:
        config = config_for("data preview", file, overrides, data)
        raytrain_ocr.preview_data(data, config, picture, count)
        out.text(f"Wrote {picture}.")


@app.command()
def suspects(
    data: Data,
    overrides: Overrides = None,
    file: ConfigFile = None,
    page: Annotated[str, typer.Option("--out", help="The review page to write.")] = "suspects.html",
    folds: Annotated[int, typer.Option(help="How many models to train, from 2 to 20.")] = 2,
    plugins: Plugins = None,
    as_json: Json = False,
) -> None:
    """Rank the labels that are probably wrong, and write a page on which to correct them."""
    with output.command(as_json) as out:
        config = config_for("data suspects", file, overrides)
        found, samples, _ = raytrain_ocr.find_suspects(data, config, page, folds)
        out.json({"suspects": [s._asdict() for s in found], "samples": samples, "page": page})
        if found:
            rows = [(f"{s.score:.1f}", s.image, s.label, s.prediction) for s in found]
            out.table(("score", "image", "label", "the model reads"), rows[:SUSPECTS_PRINTED])
        out.text(
            f"A model reads {len(found):,} of {samples:,} lines differently from their labels."
        )
        if found:
            out.text(f"Check them in a browser:  {page}")
            out.text("Then give the file that the page saves as data.corrections.")


@app.command()
def pack(
    data: Data,
    folder: NewFolder,
    overrides: Overrides = None,
    plugins: Plugins = None,
    as_json: Json = False,
) -> None:
    """Pack data into shards, on a disk or in S3, that any run can use directly."""
    with output.command(as_json) as out:
        config = config_for("data pack", None, overrides, data)
        counts = raytrain_ocr.pack_data(data, folder, config)._asdict()
        out.json(counts)
        out.text(output.format_fields(counts))


@app.command()
def synth(
    folder: NewFolder,
    overrides: Overrides = None,
    count: Annotated[int, typer.Option(help="The number of images.")] = 1000,
) -> None:
    """Write synthetic images of text lines, and a labels.txt that lists them."""
    with output.command() as out:
        config = config_for("data synth", None, overrides)
        out.text(f"Wrote {raytrain_ocr.synth_data(folder, config, count)}.")
