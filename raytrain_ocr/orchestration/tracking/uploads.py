"""Sends files to MLflow one by one, through a server's bad moments and over slow lines."""

import os
import re
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path

from raytrain_ocr.orchestration.tracking.mlflow_client import ENVIRONMENT

PAUSES = (0.5, 1.0, 2.0, 4.0, 8.0)
# No client tells how far it is within a file. One that is slower than this counts as stalled.
SLOWEST_BYTES_PER_SECOND = 10_000
# A server answers only when it has passed the whole file on to its own store.
ANSWER_SECONDS = 600
_TIMEOUT = "MLFLOW_HTTP_REQUEST_TIMEOUT"
# MLflow wraps all of these in one kind of exception, with only the text to tell them apart.
_PASSING = re.compile(
    r"too many \d+ error responses|Connection (aborted|reset)|ProtocolError|SlowDown"
    r"|database is locked|^(408|429|50[0234]) "
)


class Uploader:
    def __init__(self, on_progress: Callable[[float], None]) -> None:
        """`on_progress` is told how many seconds the next step may take, beyond the usual."""
        self._on_progress = on_progress
        self._given_up = False

    def retrying(self, action: Callable[[], object]) -> None:
        """Once pauses have not helped, none is made until something succeeds again."""
        for pause in (*PAUSES, None):
            try:
                action()
            except Exception as error:
                if self._given_up or not _PASSING.search(str(error)):
                    raise
                if pause is None:
                    self._given_up = True
                    raise
                self._on_progress(pause)
                time.sleep(pause)
            else:
                self._given_up = False
                return

    def send(self, folder: Path, upload: Callable[[str, str | None], object]) -> None:
        """Calls `upload` with each file below `folder`, and with the subfolder that holds it."""
        for file in sorted(path for path in folder.rglob("*") if path.is_file()):
            below = None if file.parent == folder else str(file.parent.relative_to(folder))
            self.retrying(partial(self._send_file, file, partial(upload, str(file), below)))

    def _send_file(self, file: Path, upload: Callable[[], object]) -> None:
        self._on_progress(file.stat().st_size / SLOWEST_BYTES_PER_SECOND)
        with _long_timeout():
            upload()
        self._on_progress(0)


@contextmanager
def _long_timeout() -> Iterator[None]:
    """MLflow takes its time-out only from the environment. One that the user has set stays."""
    before = os.environ[_TIMEOUT]
    if before == ENVIRONMENT[_TIMEOUT]:
        os.environ[_TIMEOUT] = str(ANSWER_SECONDS)
    try:
        yield
    finally:
        os.environ[_TIMEOUT] = before
