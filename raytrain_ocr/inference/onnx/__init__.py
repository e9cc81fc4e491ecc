"""Export to ONNX, and running an exported model."""
