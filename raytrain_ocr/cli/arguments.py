"""Arguments that several commands take."""

from typing import Annotated

import typer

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
Json = Annotated[bool, typer.Option("--json", help="Print one JSON object and nothing else.")]
