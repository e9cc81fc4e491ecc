"""The files in which PaddleOCR keeps a model as ONNX."""

GRAPH, SETTINGS = "inference.onnx", "inference.yml"
