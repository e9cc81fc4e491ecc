"""Reads annotated pages. A sample is one line: the page's image, and a `Region` of it.

No image is decoded here. `data/cutting.py` cuts the lines out, and docs/formats.md has the rules.
"""
