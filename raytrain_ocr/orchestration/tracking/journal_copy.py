"""Keeps the journal of a run in S3. S3 cannot append, so the head node's file is copied there.

A long journal is copied whole only now and then. The lines since that copy go to a second, small
file, the tail, which is deleted when the command ends.
"""

import json
import logging
import re
import threading
import time
from contextlib import suppress

from raytrain_ocr.errors import RunError
from raytrain_ocr.files.location import Location
from raytrain_ocr.runs import identity

log = logging.getLogger(__name__)

TAIL = ".tail"  # The suffix of the tail's name.
COPY_SECONDS = 2.0
BYTES_PER_SECOND = 200_000  # The average rate at which whole copies are made.
SYNC_SECONDS = 5.0
CLOSE_SECONDS = 60.0


def restore_copy(file: Location) -> bool:
    """Adds the events in S3 to this machine's file. Returns whether any of its lines have moved."""
    stored, mirror, record = read_copy(file), Location.of(file.local), file.parent / identity.FILE
    merged = local = _read(mirror)
    first = re.search(rb'"run": "([0-9a-f]{32})', local.partition(b"\n")[0])
    if first and record.exists() and first[1] not in record.read() + stored:
        merged = stored  # Another machine has removed that run, and begun one of the same name.
    elif stored.startswith(local):
        merged = stored
    elif not local.startswith(stored):  # A head node was lost before it had copied its last lines.
        lines = dict.fromkeys((stored + local).splitlines(keepends=True))
        merged = b"".join(sorted(lines, key=lambda line: json.loads(line)["time"]))
    if merged != local:
        mirror.write(merged)
    return not merged.startswith(local)


def read_copy(file: Location) -> bytes:
    """Returns the journal that is in S3, with its tail."""
    # The tail is read first, since a whole copy that is made in between includes it.
    tail, whole = _read(_tail_of(file)), _read(file)
    copied = set(whole.splitlines(keepends=True)) if tail else set()
    return whole + b"".join(line for line in tail.splitlines(keepends=True) if line not in copied)


class JournalCopy:
    """Copies a growing journal to S3. It has its own thread, so that MLflow cannot delay it."""

    def __init__(self, file: Location) -> None:
        self._file, self._whole_bytes, self._copied_bytes = file, 0, 0
        self._whole_due_at, self._closing, self._is_behind = 0.0, False, False
        self._wake, self._copied = threading.Event(), threading.Condition()
        self._thread = threading.Thread(target=self._follow, name="journal", daemon=True)
        self._thread.start()

    def sync(self) -> None:
        """Waits until S3 has every line. During an outage, only the first call waits, briefly."""
        size = self._file.local.stat().st_size
        self._wake.set()
        with self._copied:
            if not self._is_behind:
                done = self._copied.wait_for(lambda: self._copied_bytes >= size, SYNC_SECONDS)
                self._is_behind = not done

    def close(self) -> None:
        """Copies the last lines, and warns if that fails."""
        self._closing = True
        self._wake.set()
        self._thread.join(CLOSE_SECONDS)
        if self._copied_bytes < self._file.local.stat().st_size:
            log.warning(
                f"{self._file} lacks the last records. They are in {self._file.local}. Run the "
                "same command on this machine to copy them."
            )

    def _follow(self) -> None:
        closing = False
        while not closing:
            self._wake.wait(COPY_SECONDS)
            self._wake.clear()
            closing = self._closing
            with suppress(OSError, RunError):
                if closing or self._file.local.stat().st_size > self._copied_bytes:
                    self._copy(whole=closing or time.monotonic() >= self._whole_due_at)
                if closing:
                    _tail_of(self._file).delete()

    def _copy(self, whole: bool) -> None:
        start = 0 if whole else self._whole_bytes
        with self._file.local.open("rb") as file:
            file.seek(start)
            text = _complete_lines(file.read())
        (self._file if whole else _tail_of(self._file)).write(text)
        if whole:
            self._whole_bytes = len(text)
            self._whole_due_at = time.monotonic() + COPY_SECONDS + len(text) / BYTES_PER_SECOND
        with self._copied:
            self._copied_bytes, self._is_behind = start + len(text), False
            self._copied.notify_all()


def _tail_of(file: Location) -> Location:
    return Location(f"{file}{TAIL}")


def _read(file: Location) -> bytes:
    try:
        return _complete_lines(file.read())
    except FileNotFoundError:
        return b""


def _complete_lines(text: bytes) -> bytes:
    return text[: text.rfind(b"\n") + 1]
