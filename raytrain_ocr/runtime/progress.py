"""Shows the package's notes, and the progress of long work, in a terminal, a pipe or a notebook.

A note is a record of the `raytrain_ocr` logger, and a bar counts as one of level INFO. So
`logging.getLogger("raytrain_ocr").setLevel(logging.WARNING)` silences both.
"""

import logging
import sys
import threading
import time
from collections.abc import Generator, Iterable
from functools import cache
from operator import length_hint
from typing import TYPE_CHECKING, Any, Self, TypeVar

if TYPE_CHECKING:
    from rich.console import Console

T = TypeVar("T")

DRAW_AFTER_SECONDS = 1.0  # Quicker work shows nothing, and does not even import Rich.
DRAW_EVERY_SECONDS = 0.25
LINE_EVERY_SECONDS = 20.0  # A pipe gets lines in place of a bar.
# Rich's markup is off, so that a label such as `[red]` is printed as it is.
PLAIN: dict[str, Any] = {"markup": False, "highlight": False, "emoji": False, "soft_wrap": True}

logger = logging.getLogger("raytrain_ocr")
_open: dict[str, "Bar"] = {}


class Bar:
    """The progress of one piece of work, until it is closed or its `with` block ends.

    A bar is silent if another of its name is open. So a caller that knows the whole job can speak
    for the parts that it calls.

    Args:
        name: What is being done, such as "Reading".
        total: The size of the work, or 0 if that is unknown.
    """

    def __init__(self, name: str, total: int = 0, unit: str = "images") -> None:
        self.name, self.done, self.total, self._unit = name, 0, total, unit
        self._speaks = logger.isEnabledFor(logging.INFO) and _open.setdefault(name, self) is self
        self._due = time.monotonic() + (DRAW_AFTER_SECONDS if _can_draw() else LINE_EVERY_SECONDS)
        self._is_drawn = False

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def advance(self, count: int = 1) -> None:
        self.update(self.done + count)

    def update(self, done: int, text: str = "") -> None:
        """Is cheap enough to call for every item. `text` is shown in place of the count."""
        self.done = done
        if not self._speaks or time.monotonic() < self._due:
            return
        total = f" of {self.total:,}" if self.total else ""
        text = text or f"{done:,}{total} {self._unit}"
        if _can_draw():
            self._due, self._is_drawn = time.monotonic() + DRAW_EVERY_SECONDS, True
            _board().draw(self, text)
        else:
            self._due = time.monotonic() + LINE_EVERY_SECONDS
            logger.info(f"{self.name}  {text}")

    def close(self) -> None:
        if self._speaks:
            del _open[self.name]
        if self._is_drawn:
            _board().erase(self)
        self._speaks = self._is_drawn = False


def track(items: Iterable[T], name: str, total: int = 0, unit: str = "images") -> Generator[T]:
    """Yields the items, and counts them on a bar. By default, `total` is their length."""
    with Bar(name, total or length_hint(items), unit) as bar:
        for item in items:
            yield item
            bar.advance()


def show_notes() -> None:
    """Has notes printed, unless the application sets another level or prints them itself."""
    logger.addHandler(_Notes())
    if logger.level == logging.NOTSET:
        logger.setLevel(logging.INFO)


class _Notes(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        if _application_prints():
            return
        if in_notebook():  # A notebook shows standard error in red.
            print(record.getMessage(), file=sys.stderr if record.levelno > logging.INFO else None)
        elif _can_draw():
            colour = {logging.WARNING: "yellow", logging.ERROR: "red"}.get(record.levelno)
            _terminal().print(record.getMessage(), style=colour)
        else:
            print(record.getMessage(), file=sys.stderr, flush=True)


def _application_prints() -> bool:
    handlers = logger.handlers + (logging.getLogger().handlers if logger.propagate else [])
    return any(isinstance(handler, logging.StreamHandler) for handler in handlers)


class _Board:
    """Draws the bars, one under another. It has no thread, and leaves nothing behind."""

    def __init__(self) -> None:
        from rich.progress import BarColumn, Progress, TaskID, TextColumn, TimeRemainingColumn

        self._rich = Progress(
            TextColumn("{task.description}", markup=False),
            BarColumn(12),
            TimeRemainingColumn(),
            TextColumn("{task.fields[text]}", markup=False),
            console=_terminal(),
            auto_refresh=False,
            transient=True,
            redirect_stdout=False,
            redirect_stderr=False,
            disable=in_notebook(),  # Rich's own display would need ipywidgets there.
        )
        self._tasks: dict[Bar, TaskID] = {}
        self._cell_output: Any = None
        self._lock = threading.RLock()

    def draw(self, bar: Bar, text: str) -> None:
        with self._lock:
            if bar not in self._tasks:
                self._tasks[bar] = self._rich.add_task(bar.name, total=None, text=text)
            self._rich.update(
                self._tasks[bar], completed=bar.done, total=bar.total or None, text=text
            )
            self._refresh()

    def erase(self, bar: Bar) -> None:
        with self._lock:
            if bar in self._tasks:
                self._rich.remove_task(self._tasks.pop(bar))
                self._refresh()

    def _refresh(self) -> None:
        if in_notebook():
            from IPython.display import Pretty, display

            shown = self._rich.make_tasks_table(self._rich.tasks) if self._tasks else Pretty("")
            output = self._cell_output or display(Pretty(""), display_id=True)
            output.update(shown)
            self._cell_output = output if self._tasks else None
        elif self._tasks:
            self._rich.start()
            self._rich.refresh()
        else:
            self._rich.stop()


_board = cache(_Board)


@cache
def _terminal() -> "Console":
    from rich.console import Console

    return Console(stderr=True, force_jupyter=False, **PLAIN)


def _can_draw() -> bool:
    return in_notebook() or sys.stderr.isatty()


def in_notebook() -> bool:
    ipython = sys.modules.get("IPython")
    return ipython is not None and hasattr(ipython.get_ipython(), "kernel")
