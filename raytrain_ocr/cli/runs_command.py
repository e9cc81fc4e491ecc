"""Moved to runs.py."""

from raytrain_ocr.cli.runs import _ask  # noqa: F401
