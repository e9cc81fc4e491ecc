"""Collects the warnings that the package logs, so that a report shows what the terminal did."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager


class _Collector(logging.Handler):
    def __init__(self) -> None:
        super().__init__(logging.WARNING)
        self.messages: list[str] = []

    def emit(self, record: logging.LogRecord) -> None:
        self.messages.append(record.getMessage())
        # Python prints a warning by itself only while there is no handler, and now there is one.
        handlers = logging.getLogger(__package__).handlers + logging.getLogger().handlers
        if handlers == [self] and logging.lastResort:
            logging.lastResort.handle(record)


@contextmanager
def collect_warnings() -> Iterator[list[str]]:
    """Yields a list that receives each warning until the block ends. They are still printed."""
    logger, collector = logging.getLogger(__package__), _Collector()
    logger.addHandler(collector)
    try:
        yield collector.messages
    finally:
        logger.removeHandler(collector)
