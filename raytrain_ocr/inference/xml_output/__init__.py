"""Writes annotated pages as ALTO or PAGE XML, with a model's text. docs/predicting.md says how."""

from raytrain_ocr.inference.xml_output.writing import write_pages

__all__ = ["write_pages"]
