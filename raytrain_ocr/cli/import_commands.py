"""The commands `raytrain-ocr import config` and `import weights`."""

from typing import Annotated

import typer

from raytrain_ocr.cli import output
from raytrain_ocr.cli.arguments import NewFolder

app = typer.Typer(help="Import another trainer's config or weights.", no_args_is_help=True)

PeerConfig = Annotated[str, typer.Argument(metavar="PEER.yml", help="The other trainer's config.")]
Dictionary = Annotated[
    str | None, typer.Option(help="A character dictionary to use instead of the config's.")
]


@app.command()
def config(peer: PeerConfig, dictionary: Dictionary = None) -> None:
    """Convert a PaddleOCR, OpenOCR, mindocr or pix2tex config, and print it."""
    with output.command(as_json=False) as out:
        from raytrain_ocr.interop.configs import import_config

        out.result({}, [import_config(peer, dictionary).as_yaml().rstrip()])


@app.command()
def weights(
    peer: PeerConfig,
    file: Annotated[str, typer.Argument(help="OpenOCR's .pth or PaddleOCR's .pdparams.")],
    out: NewFolder,
    dictionary: Dictionary = None,
) -> None:
    """Convert SVTR weights to a checkpoint that predicts the same. No code in the file is run."""
    with output.command(as_json=False) as printer:
        from raytrain_ocr.interop.configs import import_weights

        unused = import_weights(peer, file, out, dictionary)
        printer.result({}, [f"Wrote {out}.", *(f"Not used: {name}" for name in unused)])
