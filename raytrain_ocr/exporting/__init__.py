"""Writes a checkpoint as one ONNX file, also with 8 bits or in PaddleOCR's format."""
