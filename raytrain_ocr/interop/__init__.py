"""Configs and weights of PaddleOCR, OpenOCR, mindocr and pix2tex."""
