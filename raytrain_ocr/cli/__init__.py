"""The command line: parse, call one function, print."""

from raytrain_ocr.cli.commands import main, run_search

__all__ = ["main", "run_search"]
