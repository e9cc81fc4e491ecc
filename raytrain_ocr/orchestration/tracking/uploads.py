"""Uploads files to MLflow one by one, with retries and with timeouts that suit slow networks."""

import os
import re
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path

from raytrain_ocr.orchestration.tracking.mlflow_client import ENVIRONMENT

RETRY_DELAYS = (0.5, 1.0, 2.0, 4.0, 8.0)
# No client reports progress within a file, so an upload that is slower than this counts as stalled.
SLOWEST_BYTES_PER_SECOND = 10_000
# A server answers only after it has copied the whole file to its own store.
UPLOAD_TIMEOUT_SECONDS = 600
_TIMEOUT = "MLFLOW_HTTP_REQUEST_TIMEOUT"
# MLflow raises the same exception for temporary and permanent errors. Only the text differs.
_TRANSIENT_ERROR = re.compile(
    r"too many \d+ error responses|Connection (aborted|reset)|ProtocolError|SlowDown"
    r"|database is locked|^(408|429|50[0234]) "
)


class Uploader:
    """Uploads files, and retries after transient errors.

    Args:
        on_progress: Called before each wait with the seconds that the wait may take, so that the
            caller can extend its own timeout. It is called with 0 after each file.
    """

    def __init__(self, on_progress: Callable[[float], None]) -> None:
        self._on_progress = on_progress
        self._given_up = False

    def with_retries(self, action: Callable[[], object]) -> None:
        """Calls `action`. If all retries fail, later calls are not retried until one succeeds."""
        for delay in (*RETRY_DELAYS, None):
            try:
                action()
            except Exception as error:
                if self._given_up or not _TRANSIENT_ERROR.search(str(error)):
                    raise
                if delay is None:
                    self._given_up = True
                    raise
                self._on_progress(delay)
                time.sleep(delay)
            else:
                self._given_up = False
                return

    def upload_folder(self, folder: Path, upload: Callable[[str, str | None], object]) -> None:
        """Calls `upload` with the path of each file under `folder`, and with its subfolder."""
        for file in sorted(path for path in folder.rglob("*") if path.is_file()):
            subfolder = None if file.parent == folder else str(file.parent.relative_to(folder))
            self.with_retries(
                partial(self._upload_file, file, partial(upload, str(file), subfolder))
            )

    def _upload_file(self, file: Path, upload: Callable[[], object]) -> None:
        self._on_progress(file.stat().st_size / SLOWEST_BYTES_PER_SECOND)
        with _long_timeout():
            upload()
        self._on_progress(0)


@contextmanager
def _long_timeout() -> Iterator[None]:
    """Extends MLflow's timeout unless the user set it. It can only be set in the environment."""
    before = os.environ[_TIMEOUT]
    if before == ENVIRONMENT[_TIMEOUT]:
        os.environ[_TIMEOUT] = str(UPLOAD_TIMEOUT_SECONDS)
    try:
        yield
    finally:
        os.environ[_TIMEOUT] = before
