"""What the commands print. Results go to stdout, and everything else to stderr."""

import io
import json
import math
import signal
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, redirect_stdout
from dataclasses import dataclass
from typing import Any, TextIO

import typer
from rich.console import Console
from rich.table import Table

from raytrain_ocr.errors import InputError, RunError
from raytrain_ocr.runtime.progress import logger, show_notes

# Rich's markup is off, so that a label such as `[red]` is printed as it is.
_PLAIN: dict[str, Any] = {"markup": False, "highlight": False, "emoji": False, "soft_wrap": True}
messages = Console(stderr=True, **_PLAIN)
LINE_EVERY_SECONDS = 20  # How often progress is printed when stderr is not a terminal.


@dataclass(frozen=True)
class Output:
    """Prints the result of a command, as text or as JSON."""

    as_json: bool
    stdout: TextIO

    def result(self, value: dict[str, Any], parts: Sequence[str | Table]) -> None:
        """Prints `value` if --json was given, and otherwise `parts`."""
        if self.as_json:
            print(json.dumps(_nan_to_none(value), ensure_ascii=False), file=self.stdout, flush=True)
            return
        self.text(parts)

    def text(self, parts: Sequence[str | Table]) -> None:
        """Prints a part of the result now. With --json it does nothing: `result` prints it all."""
        if self.as_json:
            return
        console = Console(file=self.stdout, width=None if self.stdout.isatty() else 200, **_PLAIN)
        for part in parts:
            if isinstance(part, str):
                print(part, file=self.stdout, flush=True)
            else:
                console.print(part)


@contextmanager
def command(as_json: bool) -> Iterator[Output]:
    """Sets up logging for a command, and turns an expected error into a message.

    The exit status is 2 for an InputError, 1 for a RunError or OSError, and 130 for Ctrl-C.
    """
    logger.propagate = False  # Some libraries give the root logger a handler.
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
        messages.print("Interrupted. To resume a run or a search, run the same command again.")
        raise typer.Exit(130) from None
    except BrokenPipeError:
        raise
    except (InputError, RunError, OSError) as error:
        messages.print(f"Error: {error}", style="red")
        raise typer.Exit(2 if isinstance(error, InputError) else 1) from None


def format_fields(values: dict[str, Any]) -> str:
    """Returns one line for each name and value, in two columns."""
    return "\n".join(f"{name:<20}{format_value(value)}" for name, value in values.items())


def format_value(value: Any) -> str:
    return f"{value:.4g}" if isinstance(value, float) and abs(value) < 1e4 else str(value)


def _nan_to_none(value: Any) -> Any:
    """Replaces NaN and infinity, which JSON cannot represent, with None."""
    if isinstance(value, dict):
        return {key: _nan_to_none(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_nan_to_none(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value
