"""Arguments that several commands take."""

from typing import TYPE_CHECKING, Annotated

import typer

from raytrain_ocr.cli import output

if TYPE_CHECKING:
    from raytrain_ocr.config import Config


def config_for(
    command: str, file: str | None, overrides: list[str] | None, data: str = ""
) -> "Config":
    from raytrain_ocr.api.keys import load_for

    return load_for(command, file, overrides or (), data)


def _import_plugins(plugins: list[str] | None) -> None:
    if plugins:
        with output.command():
            from raytrain_ocr.plugins.importing import import_plugins

            import_plugins(plugins)


Model = Annotated[
    str,
    typer.Argument(
        help="A checkpoint, the folder of a run or search, an MLflow run id, an ONNX file, or a "
        "pretrained model such as ppocrv6-small or hf://ORG/NAME."
    ),
]
Data = Annotated[str, typer.Argument(help="A label file, a folder, an LMDB or packed shards.")]
NewFolder = Annotated[str, typer.Argument(metavar="OUT", help="The folder to create.")]
Overrides = Annotated[
    list[str] | None,
    typer.Argument(metavar="[KEY=VALUE]...", help="Config overrides, such as optim.lr=0.002."),
]
Cluster = Annotated[
    str | None,
    typer.Option(
        metavar="ADDRESS",
        help="Spread the work over a Ray cluster: HOST:PORT, auto for the running one, or local "
        "for all GPUs of this machine.",
    ),
]
Storage = Annotated[
    str | None, typer.Option(help="The folder or S3 prefix of the runs (default: runs).")
]
TrackingUri = Annotated[
    str | None, typer.Option(help="The run's tracking.uri with its password, if it has one.")
]
# The option imports them itself, so a command only has to declare it.
Plugins = Annotated[
    list[str] | None,
    typer.Option(
        "--plugin",
        metavar="MODULE",
        callback=_import_plugins,
        help="Import this module or .py file first. It adds models, augmentations or formats.",
    ),
]
Json = Annotated[bool, typer.Option("--json", help="Print one JSON object and nothing else.")]
