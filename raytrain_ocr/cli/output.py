"""How the commands print. Results go to stdout, and everything else to stderr."""

import io
import json
import math
import os
import shutil
import signal
import sys
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, redirect_stdout
from dataclasses import dataclass
from typing import Any, TextIO

import typer

from raytrain_ocr.errors import InputError, RunError
from raytrain_ocr.runtime.progress import PLAIN, logger, show_notes


@dataclass(frozen=True)
class Output:
    """Prints the result of a command. With --json only `json` prints, and otherwise the rest."""

    as_json: bool
    stdout: TextIO

    def json(self, value: Mapping[str, Any]) -> None:
        if self.as_json:
            print(json.dumps(_nan_to_none(value), ensure_ascii=False), file=self.stdout, flush=True)

    def text(self, *lines: str) -> None:
        if lines and not self.as_json:
            print(*lines, sep="\n", file=self.stdout, flush=True)

    def table(
        self, headings: Iterable[str], rows: Iterable[Iterable[str]], right: Iterable[str] = ()
    ) -> None:
        """Prints a table whose long cells are folded. The columns in `right` are aligned so."""
        if self.as_json:
            return
        from rich.box import SIMPLE_HEAD
        from rich.console import Console
        from rich.table import Table

        table = Table(box=SIMPLE_HEAD)
        for name in headings:
            table.add_column(name, justify="right" if name in right else "left", overflow="fold")
        for row in rows:
            table.add_row(*row)
        Console(file=self.stdout, width=None if self.stdout.isatty() else 200, **PLAIN).print(table)


@contextmanager
def command(as_json: bool = False) -> Iterator[Output]:
    """Sets up the process for a command, and turns an expected error into a message.

    The exit status is 2 for an InputError, 1 for a RunError or OSError, and 130 for Ctrl-C.
    """
    logger.handlers, logger.propagate = [], False  # Some libraries give the root logger a handler.
    show_notes()
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):  # Labels are UTF-8, whatever the locale is.
            stream.reconfigure(encoding="utf-8", errors="backslashreplace")
    out = Output(as_json, sys.stdout)
    try:
        with redirect_stdout(sys.stderr):  # What a library prints is not part of the result.
            yield out
    except KeyboardInterrupt:
        logger.warning("Interrupted. To resume a run or a search, run the same command again.")
        raise typer.Exit(130) from None
    except BrokenPipeError:
        raise
    except (InputError, RunError, OSError) as error:
        logger.error(f"Error: {error}")
        raise typer.Exit(2 if isinstance(error, InputError) else 1) from None


def format_fields(values: Mapping[str, Any]) -> str:
    """Returns one line for each name and value, in two columns."""
    return "\n".join(f"{name:<20}{format_value(value)}" for name, value in values.items())


def format_value(value: Any) -> str:
    return f"{value:.4g}" if isinstance(value, float) and abs(value) < 1e4 else str(value)


def relative_to_cwd(path: str) -> str:
    return path.removeprefix(os.getcwd() + os.sep)


def program() -> str:
    """Returns this program's name, or its path if its environment is not activated."""
    script = os.path.join(os.path.dirname(sys.executable), "raytrain-ocr")
    return "raytrain-ocr" if shutil.which("raytrain-ocr") == script else os.path.relpath(script)


def _nan_to_none(value: Any) -> Any:
    """Replaces NaN and infinity, which JSON cannot represent, with None."""
    if isinstance(value, dict):
        return {key: _nan_to_none(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_nan_to_none(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value
