"""The program, and its smallest commands: `init`, `ui` and `import`."""

import logging
import os
import shlex
import sys
from pathlib import Path
from typing import Annotated

import typer

import raytrain_ocr
from raytrain_ocr.cli import data, models, output, predict, runs, training
from raytrain_ocr.cli.arguments import NewFolder, Plugins, Storage
from raytrain_ocr.runtime.process import reduce_gc_overhead
from raytrain_ocr.runtime.progress import logger

app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)
imports = typer.Typer(help="Import another trainer's config or weights.", no_args_is_help=True)

app.add_typer(training.app)
app.add_typer(predict.app)
app.add_typer(models.app)
app.add_typer(runs.app, name="runs")
app.add_typer(data.app, name="data")
app.add_typer(imports, name="import")

PeerConfig = Annotated[str, typer.Argument(metavar="PEER.yml", help="The other trainer's config.")]
Dictionary = Annotated[
    str | None, typer.Option(help="A character dictionary to use instead of the config's.")
]


def main() -> None:
    """Runs the `raytrain-ocr` command."""
    # File names in label files and in Arrow are UTF-8, so Python restarts in UTF-8 mode if needed.
    if sys.getfilesystemencoding() != "utf-8":
        command = [sys.executable, "-X", "utf8", *sys.orig_argv[1:]]
        os.execve(sys.executable, command, os.environ | {"PYTHONUTF8": "1"})
    reduce_gc_overhead()
    app(prog_name="raytrain-ocr")


@app.callback()
def program(
    quiet: Annotated[
        bool, typer.Option("--quiet", "-q", help="Show no progress or notes.")
    ] = False,
) -> None:
    """Train OCR models and tune their hyperparameters on Ray, with tracking in MLflow."""
    if quiet:
        logger.setLevel(logging.WARNING)


@app.command()
def init(
    folder: Annotated[Path, typer.Argument(help="Where to write the files.")] = Path(),
) -> None:
    """Write example experiments, a notebook and cluster files. Existing files are kept."""
    with output.command() as out:
        written, kept = raytrain_ocr.init(folder)
        quickstart = shlex.quote(str(folder / "experiments" / "quickstart.yaml"))
        out.text(*(f"Wrote {file}" for file in written))
        out.text(*(f"Kept  {file}, which exists" for file in kept))
        out.text(f"Try it: {output.program()} train {quickstart}")


@app.command()
def ui(
    storage: Storage = None,
    port: Annotated[int, typer.Option(help="The port to listen on.")] = 5000,
    plugins: Plugins = None,
) -> None:
    """Serve MLflow's UI for the stored runs. It listens only on 127.0.0.1."""
    with output.command():
        raytrain_ocr.ui(storage, port)


@imports.command()
def config(peer: PeerConfig, dictionary: Dictionary = None) -> None:
    """Convert a PaddleOCR, OpenOCR, mindocr or pix2tex config, and print it."""
    with output.command() as out:
        out.text(raytrain_ocr.import_config(peer, dictionary).as_yaml().rstrip())


@imports.command()
def weights(
    peer: PeerConfig,
    file: Annotated[str, typer.Argument(help="OpenOCR's .pth or PaddleOCR's .pdparams.")],
    folder: NewFolder,
    dictionary: Dictionary = None,
) -> None:
    """Convert SVTR weights to a checkpoint that predicts the same. No code in the file is run."""
    with output.command() as out:
        unused = raytrain_ocr.import_weights(peer, file, folder, dictionary)
        out.text(f"Wrote {folder}.", *(f"Not used: {name}" for name in unused))
