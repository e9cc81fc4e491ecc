"""The command that times a config."""

from typing import Annotated

import typer

from raytrain_ocr.cli import output
from raytrain_ocr.cli.arguments import ConfigFile, Json, Overrides

app = typer.Typer()


@app.command()
def bench(
    config: ConfigFile,
    overrides: Overrides = None,
    seconds: Annotated[float, typer.Option(min=0.01, help="How long to measure.")] = 15,
    as_json: Json = False,
) -> None:
    """Time one worker's training on the configured data. No run is stored."""
    with output.command(as_json) as out:
        from raytrain_ocr import load_config

        loaded = load_config(config, overrides or ())
        from raytrain_ocr.orchestration.bench import bench_one_worker

        measured = bench_one_worker(loaded, seconds)
        out.result(measured, [output.figures(measured)])
