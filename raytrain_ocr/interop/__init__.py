"""Imports the configs and weights of other OCR trainers, which this package calls peers.

The peers are PaddleOCR, OpenOCR, mindocr and pix2tex. The entry points are
`configs.import_config` and `weights.import_weights`.
"""
