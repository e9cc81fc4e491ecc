"""The command line. Each command parses its arguments, calls one public function and prints.

`raytrain_ocr` imports a function only when it is used, so `--help` is fast. A command loads its
config before that, so that a mistake in it is reported without waiting for PyTorch or Ray.
"""

from raytrain_ocr.cli.commands import main
from raytrain_ocr.cli.training import run_search

__all__ = ["main", "run_search"]
