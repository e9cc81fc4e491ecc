"""SVTR and SVTRv2, for text lines."""
