"""`raytrain-ocr bench`, which measures the training speed of a config."""

from typing import Annotated

import typer

from raytrain_ocr.cli import output
from raytrain_ocr.cli.arguments import ConfigFile, Json, Overrides, Plugins
from raytrain_ocr.cli.keys import load_for

app = typer.Typer()


@app.command()
def bench(
    config: ConfigFile,
    overrides: Overrides = None,
    seconds: Annotated[float, typer.Option(min=0.01, help="How many seconds to measure for.")] = 15,
    trace: Annotated[
        str | None,
        typer.Option(metavar="FILE.json", help="Write a profiler trace to open in Perfetto."),
    ] = None,
    plugins: Plugins = None,
    as_json: Json = False,
) -> None:
    """Measure training speed, and show the time of each phase of a step. No run is stored."""
    with output.command(as_json) as out:
        loaded = load_for("bench", config, overrides)
        from raytrain_ocr.files.location import Location
        from raytrain_ocr.orchestration.bench import bench_here

        measured = bench_here(loaded, seconds, Location.of(trace) if trace else None)
        plain = {k: v for k, v in measured.items() if k not in ("phase_seconds", "advice")}
        step = sum(measured["phase_seconds"].values())
        phases = [
            f"  {phase:<14}{1000 * value:>9,.1f} ms{value / step:>6.0%}"
            for phase, value in measured["phase_seconds"].items()
        ]
        heading = "\nOne step, with its phases run one after another:"
        out.result(
            measured, [output.format_fields(plain), heading, *phases, "", *measured["advice"]]
        )
