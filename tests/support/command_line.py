"""The command line in this process, which spares each test the imports."""

import gc
import logging
import signal
from contextlib import contextmanager

from typer.testing import CliRunner

from raytrain_ocr.cli.commands import app


@contextmanager
def restoring_the_process():
    """A command takes the process for its own, and sets what later tests rely on."""
    logger = logging.getLogger("raytrain_ocr")
    logging_before = list(logger.handlers), logger.propagate, logger.level
    on_sigterm, thresholds = signal.getsignal(signal.SIGTERM), gc.get_threshold()
    # A shell has its background jobs ignore SIGINT, and the tests may be one.
    on_sigint = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        yield
    finally:
        logger.handlers, logger.propagate, level = logging_before
        logger.setLevel(level)
        signal.signal(signal.SIGINT, on_sigint)
        signal.signal(signal.SIGTERM, on_sigterm)
        gc.set_threshold(*thresholds)


def run(*arguments, status=0):
    with restoring_the_process():
        result = CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)
    assert result.exit_code == status, result.output
    return result
