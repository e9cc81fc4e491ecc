"""Texts: their Unicode, their tokens and their scores."""
