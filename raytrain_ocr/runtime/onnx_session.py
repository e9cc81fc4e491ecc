"""Opens ONNX files with ONNX Runtime."""

import os
from typing import Any

from raytrain_ocr.errors import InputError
from raytrain_ocr.files.location import Location

# Every file that `export` writes has a metadata entry of this name.
EXPORT_METADATA = "raytrain_ocr"


def open_session(content: bytes, file: Location, threads: int = 1, optimize: bool = True) -> Any:
    """Returns an inference session on the CPU. `file` is the origin of `content`, for messages."""
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")  # Prediction must not use the network.
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    options.log_severity_level = 4  # Errors are raised, so they need no logging.
    if not optimize:
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    try:
        # Its fallback would print to standard output, and then try the same provider again.
        providers = ["CPUExecutionProvider"]
        return onnxruntime.InferenceSession(content, options, providers, enable_fallback=False)
    except Exception as error:  # ONNX Runtime's exceptions have no other common base class.
        raise InputError(f"ONNX Runtime cannot open {file}: {str(error).strip()}") from None
