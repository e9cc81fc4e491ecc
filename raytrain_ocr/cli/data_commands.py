"""The commands `raytrain-ocr data check`, `preview`, `suspects`, `pack` and `synth`."""

from typing import Annotated

import typer

from raytrain_ocr.cli import output, prediction_output, training_output
from raytrain_ocr.cli.arguments import Data, Json, NewFolder, Overrides, Plugins
from raytrain_ocr.cli.keys import load_for
from raytrain_ocr.errors import InputError

app = typer.Typer(
    help="Check, preview, pack or generate data, or find wrong labels.", no_args_is_help=True
)

ConfigOption = Annotated[
    str | None, typer.Option(help="A YAML config with model and data settings.")
]


@app.command()
def check(
    data: Data,
    overrides: Overrides = None,
    config: ConfigOption = None,
    plugins: Plugins = None,
    as_json: Json = False,
) -> None:
    """Count and list the samples that training would skip."""
    with output.command(as_json) as out:
        from raytrain_ocr.cli.data_inspection import check_data

        report = check_data(data, load_for("data check", config, overrides, data))
        out.result(report.fields, [report.text])
        if not report.fields["usable"]:
            raise InputError("No sample is usable.")


@app.command()
def preview(
    data: Data,
    overrides: Overrides = None,
    config: ConfigOption = None,
    out: Annotated[str, typer.Option(help="The PNG file to write.")] = "preview.png",
    count: Annotated[int, typer.Option(min=1, max=500, help="The number of samples.")] = 48,
    plugins: Plugins = None,
) -> None:
    """Draw a grid of samples exactly as the model sees them in training."""
    with output.command(as_json=False) as printer:
        from raytrain_ocr.cli.data_inspection import preview_data
        from raytrain_ocr.files.location import Location

        loaded = load_for("data preview", config, overrides, data)
        preview_data(data, loaded, count, Location.of(out))
        printer.result({}, [f"Wrote {out}."])


@app.command()
def suspects(
    data: Data,
    overrides: Overrides = None,
    config: ConfigOption = None,
    out: Annotated[str, typer.Option(help="The review page to write.")] = "suspects.html",
    folds: Annotated[int, typer.Option(min=2, max=20, help="How many models to train.")] = 2,
    plugins: Plugins = None,
    as_json: Json = False,
) -> None:
    """Rank the labels that are probably wrong, and write a page on which to correct them."""
    with output.command(as_json) as printer:
        from raytrain_ocr.config.schema import FINE_TUNING
        from raytrain_ocr.files.location import Location

        names_model = any(override.startswith("model.name=") for override in overrides or ())
        loaded = load_for(
            "data suspects", config or ({} if names_model else FINE_TUNING), overrides
        )
        from raytrain_ocr.labelling.suspects import find_suspects

        with (
            training_output.live_progress(loaded) as training,
            prediction_output.progress() as reading,
        ):
            found, judged = find_suspects(data, loaded, folds, Location.of(out), training, reading)
        fields = {"suspects": [s._asdict() for s in found], "samples": judged, "page": out}
        printer.result(fields, prediction_output.describe_suspects(found, judged, out))


@app.command()
def pack(
    data: Data,
    out: NewFolder,
    overrides: Overrides = None,
    plugins: Plugins = None,
    as_json: Json = False,
) -> None:
    """Pack data into shards, on a disk or in S3, that any run can use directly."""
    with output.command(as_json) as printer:
        from raytrain_ocr.data.splits import save_dataset
        from raytrain_ocr.files.location import Location

        config = load_for("data pack", None, overrides, data)
        readable = save_dataset(data, config, Location.of(out)).readable
        counts = {"samples": len(readable), "unreadable": int((~readable).sum())}
        printer.result(counts, [output.format_fields(counts)])


@app.command()
def synth(
    out: NewFolder,
    overrides: Overrides = None,
    count: Annotated[int, typer.Option(min=1, help="The number of images.")] = 1000,
) -> None:
    """Write synthetic images of text lines, and a labels.txt that lists them."""
    with output.command(as_json=False) as printer:
        from raytrain_ocr.data.synthetic_files import write_lines
        from raytrain_ocr.files.location import Location

        labels = write_lines(Location.of(out), count, load_for("data synth", None, overrides))
        printer.result({}, [f"Wrote {labels}."])
