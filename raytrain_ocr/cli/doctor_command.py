"""`raytrain-ocr doctor`, which checks a machine or a cluster."""

from typing import Annotated

import typer
from rich.box import SIMPLE_HEAD
from rich.table import Column, Table

from raytrain_ocr.cli import output
from raytrain_ocr.cli.arguments import Json, Overrides, Plugins
from raytrain_ocr.cli.keys import load_for

app = typer.Typer()


@app.command()
def doctor(
    config: Annotated[
        str | None, typer.Argument(metavar="[CONFIG]", help="An optional YAML config file.")
    ] = None,
    overrides: Overrides = None,
    plugins: Plugins = None,
    as_json: Json = False,
) -> None:
    """Check that every node can train, and compare each fast path with eager PyTorch."""
    with output.command(as_json) as out:
        # CONFIG is optional, so the first argument may be an override.
        if config and "=" in config and not config.endswith((".yaml", ".yml")):
            overrides = [config, *(overrides or ())]
            config = None
        loaded = load_for("doctor", config, overrides)
        from raytrain_ocr.orchestration.doctor import doctor

        found = doctor(loaded)
        texts = (Column(name, overflow="fold", no_wrap=False) for name in ("found", "fix"))
        table = Table("node", "check", "status", *texts, box=SIMPLE_HEAD)
        for node in found["nodes"]:
            for check in node["checks"]:
                table.add_row(node["name"], *check.values())
        verdict = (
            "Ready to train." if found["ok"] else "Not ready to train. Fix the failures first."
        )
        out.result(found, [table, verdict])
    raise typer.Exit(0 if found["ok"] else 1)
