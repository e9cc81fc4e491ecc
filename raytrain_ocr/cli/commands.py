"""The entry point, and the commands `init`, `train`, `tune` and `ui`.

Every command imports what it needs inside its function, so that `--help` is fast. It loads the
config before it imports PyTorch or Ray, so that a mistake in the config is reported quickly.
"""

import os
import sys
from collections.abc import Mapping
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from raytrain_ocr.cli import (
    bench_command,
    data_commands,
    doctor_command,
    export_command,
    import_commands,
    model_commands,
    output,
    runs_command,
    training_output,
)
from raytrain_ocr.cli.arguments import ConfigFile, Json, Overrides, Plugins
from raytrain_ocr.cli.keys import load_for
from raytrain_ocr.errors import RunError
from raytrain_ocr.runtime.process import reduce_gc_overhead
from raytrain_ocr.runtime.timing import CommandClock

if TYPE_CHECKING:
    from raytrain_ocr.config import Config

app = typer.Typer(
    help="Train OCR models and tune their hyperparameters on Ray, with tracking in MLflow.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)

app.add_typer(model_commands.app)
app.add_typer(export_command.app)
app.add_typer(bench_command.app)
app.add_typer(doctor_command.app)
app.add_typer(runs_command.app, name="runs")
app.add_typer(data_commands.app, name="data")
app.add_typer(import_commands.app, name="import")


@app.command()
def init(
    folder: Annotated[Path, typer.Argument(help="Where to write the files.")] = Path(),
) -> None:
    """Write example experiment and cluster files. Existing files are kept."""
    with output.command(as_json=False) as out:
        from raytrain_ocr.cli.starter_files import write_starter

        out.result({}, training_output.describe_starter(write_starter(folder), folder))


@app.command()
def train(
    config: ConfigFile, overrides: Overrides = None, plugins: Plugins = None, as_json: Json = False
) -> None:
    """Train one model on Ray. Run the same command again to resume."""
    clock = CommandClock()
    with output.command(as_json) as out:
        loaded = load_for("train", config, overrides)
        from raytrain_ocr import train

        with training_output.live_progress(loaded) as watch:
            result = train(
                loaded,
                watch,
                on_result=lambda early: out.text(training_output.describe_run(early, loaded)),
                clock=clock,
            )
        out.result(asdict(result), training_output.describe_records(result, result.seconds, loaded))
    raise typer.Exit(result.status != "finished")


@app.command()
def tune(
    config: ConfigFile, overrides: Overrides = None, plugins: Plugins = None, as_json: Json = False
) -> None:
    """Search the hyperparameters in tune.space. Run the same command again to resume."""
    clock = CommandClock()
    with output.command(as_json) as out:
        from raytrain_ocr import load_config

        _search(load_config(config, overrides or ()), out, clock)


@app.command()
def ui(
    storage: Annotated[str | None, typer.Option(help="The folder of runs (default: runs).")] = None,
    port: Annotated[int, typer.Option(help="The port to listen on.")] = 5000,
    plugins: Plugins = None,
) -> None:
    """Serve MLflow's UI for the stored runs. It listens only on 127.0.0.1."""
    with output.command(as_json=False):
        from raytrain_ocr import load_config
        from raytrain_ocr.files.location import Location
        from raytrain_ocr.orchestration.tracking.ui import serve

        serve(Location.of(storage or load_config().storage), port)


def main() -> None:
    """Runs the `raytrain-ocr` command."""
    # File names in label files and in Arrow are UTF-8, so Python restarts in UTF-8 mode if needed.
    if sys.getfilesystemencoding() != "utf-8":
        command = [sys.executable, "-X", "utf8", *sys.orig_argv[1:]]
        os.execve(sys.executable, command, os.environ | {"PYTHONUTF8": "1"})
    reduce_gc_overhead()
    app(prog_name="raytrain-ocr")


def run_search(on_cpu: Mapping[str, Any], on_gpu: Mapping[str, Any]) -> None:
    """Runs `tune` from an experiment script, with the config that suits the hardware.

    The script then accepts `KEY=VALUE` overrides and `--json`, as `raytrain-ocr tune` does.

    Args:
        on_cpu: The config to use if the search will run on CPUs.
        on_gpu: The config to use if it will run on GPUs.
    """

    def search(overrides: Overrides = None, as_json: Json = False) -> None:
        clock = CommandClock()
        with output.command(as_json) as out:
            from raytrain_ocr import load_config

            config = load_config(on_cpu, overrides or ())
            from raytrain_ocr.orchestration.cluster.connection import Connection, node_resources
            from raytrain_ocr.orchestration.cluster.ray_internals import local_resources
            from raytrain_ocr.orchestration.cluster.resources import uses_gpu

            with Connection() as cluster:
                if not cluster.is_private:
                    cluster.wait()
                nodes = [local_resources()] if cluster.is_private else node_resources()
                if uses_gpu(config.cluster, nodes):
                    config = load_config(on_gpu, overrides or ())
                _search(config, out, clock)

    reduce_gc_overhead()
    typer.run(search)


def _search(config: "Config", out: output.Output, clock: CommandClock) -> None:
    from raytrain_ocr import tune

    with training_output.live_progress(config) as watch:
        result = tune(
            config,
            watch,
            on_result=lambda early: out.text(training_output.describe_search(early, config)),
            clock=clock,
        )
    records = training_output.describe_records(result.best, result.seconds, config, result.summary)
    out.result(asdict(result), records + training_output.describe_continuation(result))
    if result.best is None:
        statuses = " or ".join(sorted({trial.status for trial in result.trials}))
        raise RunError(f"All {len(result.trials)} trials {statuses}, so there is no best one.")
