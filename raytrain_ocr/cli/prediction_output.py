"""Moved to runtime/progress.py."""
