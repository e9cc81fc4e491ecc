"""Writes annotated pages as ALTO or PAGE XML, with a model's text. docs/predicting.md says how."""
