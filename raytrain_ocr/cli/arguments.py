"""Arguments that several commands take."""

from typing import Annotated

import typer

from raytrain_ocr.cli import output


def _import_plugins(plugins: list[str] | None) -> None:
    if plugins:
        with output.command(as_json=False):
            from raytrain_ocr.plugins.importing import import_plugins

            import_plugins(plugins)


ConfigFile = Annotated[str, typer.Argument(metavar="CONFIG", help="A YAML config file.")]
CheckpointPath = Annotated[
    str, typer.Argument(help="A checkpoint, the folder of a run or search, or an MLflow run id.")
]
Data = Annotated[str, typer.Argument(help="A label file, a folder, an LMDB or packed shards.")]
NewFolder = Annotated[str, typer.Argument(help="The folder to create.")]
Overrides = Annotated[
    list[str] | None,
    typer.Argument(metavar="[KEY=VALUE]...", help="Config overrides, such as optim.lr=0.002."),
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
