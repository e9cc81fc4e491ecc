"""Keeps the journal of a run in S3. S3 cannot append, so the head node's file is copied there."""

import json
import logging
import threading
from contextlib import suppress

from raytrain_ocr.errors import RunError
from raytrain_ocr.location import Location

log = logging.getLogger(__name__)

COPY_SECONDS = 2.0
BYTES_PER_SECOND = (
    200_000  # Each copy is of the whole file, so a long journal is copied less often.
)
CLOSE_SECONDS = 60.0


def merge_journals(stored: bytes, local: bytes) -> bytes:
    """Returns the complete lines of both journals, each once, in order of time.

    The two can diverge if a head node was lost before it had copied its last lines.
    """
    stored, local = (text[: text.rfind(b"\n") + 1] for text in (stored, local))
    if stored.startswith(local) or local.startswith(stored):
        return max(stored, local, key=len)
    lines = dict.fromkeys((stored + local).splitlines(keepends=True))
    return b"".join(sorted(lines, key=lambda line: json.loads(line)["time"]))


class JournalCopy:
    """Copies a growing journal to S3. It has its own thread, so that MLflow cannot delay it."""

    def __init__(self, file: Location) -> None:
        self._file, self._copied_bytes = file, 0
        self._closing = threading.Event()
        self._thread = threading.Thread(target=self._follow, name="journal", daemon=True)
        self._thread.start()

    def close(self) -> None:
        """Copies the last lines, and warns if that fails."""
        self._closing.set()
        self._thread.join(CLOSE_SECONDS)
        if self._copied_bytes < self._file.local.stat().st_size:
            log.warning(
                f"{self._file} lacks the last records. They are in {self._file.local}. Run the "
                "same command on this machine to copy them."
            )

    def _follow(self) -> None:
        closing = False
        while not closing:
            closing = self._closing.wait(COPY_SECONDS + self._copied_bytes / BYTES_PER_SECOND)
            with suppress(OSError, RunError):
                if self._file.local.stat().st_size > self._copied_bytes:
                    text = self._file.local.read_bytes()
                    self._file.write(text)
                    self._copied_bytes = len(text)
