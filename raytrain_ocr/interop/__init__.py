"""Imports the configs and weights of other OCR trainers, which this package calls peers.

The peers are PaddleOCR, OpenOCR, mindocr and pix2tex. The entry points are
`import_config` and `import_weights`, in `configs.py`. Each family translates its own networks.
"""
