"""The process and its libraries: cores, timing, warnings, and ONNX Runtime's sessions."""
