"""The command that checks a machine or a cluster."""

from typing import Annotated

import typer
from rich.box import SIMPLE_HEAD
from rich.table import Column, Table

from raytrain_ocr.cli import output
from raytrain_ocr.cli.arguments import Json, Overrides

app = typer.Typer()


@app.command()
def doctor(
    config: Annotated[
        str | None, typer.Argument(metavar="[CONFIG]", help="A YAML file; by default, none.")
    ] = None,
    overrides: Overrides = None,
    as_json: Json = False,
) -> None:
    """Check that every node can train, and try each fast path against the plain one."""
    with output.command(as_json) as out:
        from raytrain_ocr import load_config

        if config and "=" in config and not config.endswith((".yaml", ".yml")):
            overrides = [config, *(overrides or ())]
            config = None
        loaded = load_config(config, overrides or ())
        from raytrain_ocr.orchestration.doctor import doctor

        found = doctor(loaded)
        texts = (Column(name, overflow="fold", no_wrap=False) for name in ("found", "fix"))
        table = Table("node", "check", "status", *texts, box=SIMPLE_HEAD)
        for node in found["nodes"]:
            for check in node["checks"]:
                table.add_row(node["name"], *check.values())
        verdict = (
            "It can train." if found["ok"] else "It cannot train until the failures are fixed."
        )
        parts: list[str | Table] = [table, verdict]
        out.result(found, parts)
    raise typer.Exit(0 if found["ok"] else 1)
