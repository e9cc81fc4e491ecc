"""Scores a model, compares two, and writes their reports."""
