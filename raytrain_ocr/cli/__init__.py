"""The command line. Each command parses its arguments, calls one function and prints."""

from raytrain_ocr.cli.commands import main, run_search

__all__ = ["main", "run_search"]
