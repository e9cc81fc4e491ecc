"""Each command imports what it needs when it runs, so that `--help` answers at once."""

from collections.abc import Mapping
from dataclasses import asdict
from typing import Annotated, Any

import typer

from raytrain_ocr.cli import data_commands, import_commands, output
from raytrain_ocr.cli.arguments import CheckpointPath, ConfigFile, Data, Json, Overrides
from raytrain_ocr.errors import RunError

app = typer.Typer(
    help="Train and search OCR recognisers on Ray, recorded in MLflow.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)

app.add_typer(data_commands.app, name="data")
app.add_typer(import_commands.app, name="import")


@app.command()
def train(config: ConfigFile, overrides: Overrides = None, as_json: Json = False) -> None:
    """Train one model on Ray Train. The same command again resumes it."""
    with output.command(as_json) as out:
        from raytrain_ocr import load_config

        loaded = load_config(config, overrides or ())
        from raytrain_ocr import train

        with output.live_progress(loaded) as watch:
            result = train(loaded, watch)
        out.result(asdict(result), output.describe_run(result, loaded))
    raise typer.Exit(result.status != "finished")


@app.command()
def tune(config: ConfigFile, overrides: Overrides = None, as_json: Json = False) -> None:
    """Search tune.space on Ray Tune. The same command again resumes it."""
    with output.command(as_json) as out:
        from raytrain_ocr import load_config

        _search(load_config(config, overrides or ()), out)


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


@app.command()
def ui(
    storage: Annotated[str | None, typer.Option(help="By default, runs.")] = None,
    port: int = 5000,
) -> None:
    """Open MLflow on the runs of this folder, on loopback."""
    with output.command(as_json=False):
        from raytrain_ocr import load_config
        from raytrain_ocr.location import Location
        from raytrain_ocr.orchestration.ui import serve

        serve(Location.of(storage or load_config().storage), port)


def main() -> None:
    app(prog_name="raytrain-ocr")


def run_search(on_cpu: Mapping[str, Any], on_gpu: Mapping[str, Any]) -> None:
    """The whole of an experiment script: `tune`, on whichever config suits the cluster."""

    def search(overrides: Overrides = None, as_json: Json = False) -> None:
        with output.command(as_json) as out:
            from raytrain_ocr import load_config

            config = load_config(on_cpu, overrides or ())
            from raytrain_ocr.orchestration.connection import connected, node_resources
            from raytrain_ocr.orchestration.resources import uses_gpu

            with connected():
                if uses_gpu(config.cluster, node_resources()):
                    config = load_config(on_gpu, overrides or ())
                _search(config, out)

    typer.run(search)


def _search(config: Any, out: output.Output) -> None:
    from raytrain_ocr import tune

    with output.live_progress(config) as watch:
        result = tune(config, watch)
    out.result(asdict(result), output.describe_search(result, config))
    if result.best is None:
        ends = " or ".join(sorted({trial.status for trial in result.trials}))
        raise RunError(f"All {len(result.trials)} trials {ends}, so there is no best one.")
