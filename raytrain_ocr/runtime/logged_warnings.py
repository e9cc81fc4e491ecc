"""Collects the warnings that the package logs, so that a report shows what the terminal did."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager

from raytrain_ocr.runtime.progress import logger


class _Collector(logging.Handler):
    def __init__(self) -> None:
        super().__init__(logging.WARNING)
        self.messages: list[str] = []

    def emit(self, record: logging.LogRecord) -> None:
        self.messages.append(record.getMessage())


@contextmanager
def collect_warnings() -> Iterator[list[str]]:
    """Yields a list that receives each warning until the block ends. They are still printed."""
    collector = _Collector()
    logger.addHandler(collector)
    try:
        yield collector.messages
    finally:
        logger.removeHandler(collector)
