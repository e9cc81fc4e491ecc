"""PP-OCR recognisers, whose network is a list of operators that was read from an ONNX file."""
