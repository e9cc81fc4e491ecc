"""Notes and bars, in a pipe and in a terminal. The example notebook's test has them in a kernel."""

import io
import logging
import subprocess
import sys

import pytest

from raytrain_ocr.runtime import progress
from raytrain_ocr.runtime.logged_warnings import collect_warnings
from raytrain_ocr.runtime.progress import Bar, track

log = logging.getLogger("raytrain_ocr.anything")


@pytest.fixture(autouse=True)
def no_waiting(monkeypatch):
    for name in ("DRAW_AFTER_SECONDS", "DRAW_EVERY_SECONDS", "LINE_EVERY_SECONDS"):
        monkeypatch.setattr(progress, name, 0)
    # Notes are not printed while an application has a handler, as pytest has.
    monkeypatch.setattr(progress, "_application_prints", lambda: False)


def test_a_pipe_gets_lines_on_standard_error(capsys):
    assert list(track("ab", "Reading")) == ["a", "b"]
    assert list(track(map(str, "a"), "Listing", unit="files")) == ["a"]
    lines = "Reading  1 of 2 images\nReading  2 of 2 images\nListing  1 files\n"
    assert tuple(capsys.readouterr()) == ("", lines)


def test_quick_work_shows_nothing(capsys, monkeypatch):
    monkeypatch.setattr(progress, "LINE_EVERY_SECONDS", 3600)
    list(track("ab", "Reading"))
    assert not capsys.readouterr().err


def test_the_outer_bar_of_a_name_speaks_until_it_is_closed(capsys):
    with Bar("Reading", 2000) as whole:
        list(track("ab", "Reading"))
        whole.advance(2)
    list(track("a", "Reading"))
    assert capsys.readouterr().err == "Reading  2 of 2,000 images\nReading  1 of 1 images\n"


def test_a_terminal_gets_a_bar_and_its_cursor_back_after_an_error(monkeypatch):
    terminal = io.StringIO()
    terminal.isatty = lambda: True
    monkeypatch.setattr(sys, "stderr", terminal)
    monkeypatch.setenv("TERM", "xterm")
    progress._terminal.cache_clear()
    progress._board.cache_clear()
    with pytest.raises(KeyboardInterrupt), Bar("[red]", 4) as bar:
        bar.update(2)
        log.info("A [bold] note.")
        raise KeyboardInterrupt
    shown = terminal.getvalue()
    assert all(part in shown for part in ("[red]", "━", "2 of 4 images", "A [bold] note."))
    hide_cursor, show_cursor = "\x1b[?25l", "\x1b[?25h"
    assert shown.rindex(show_cursor) > shown.rindex(hide_cursor)


def test_collected_warnings_are_still_printed(capsys):
    with collect_warnings() as warnings:
        log.info("A note.")
        log.warning("A warning.")
    log.warning("Later.")
    assert (warnings, capsys.readouterr().err) == (["A warning."], "A note.\nA warning.\nLater.\n")


@pytest.mark.parametrize(
    ("setting", "printed"),
    [
        ("pass", "Reading  1 of 1 images\nA warning.\n"),
        ("logging.getLogger('raytrain_ocr').setLevel('WARNING')", "A warning.\n"),
        ("logging.basicConfig(format='> %(message)s')", "> Reading  1 of 1 images\n> A warning.\n"),
    ],
)
def test_a_script_sees_each_note_once_unless_it_asks_otherwise(setting, printed):
    code = f"""import logging; {setting}
from raytrain_ocr.runtime import progress
progress.LINE_EVERY_SECONDS = 0
list(progress.track("a", "Reading"))
logging.getLogger("raytrain_ocr.data").warning("A warning.")"""
    ran = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True)
    assert (ran.stdout, ran.stderr) == ("", printed)
