"""What the traced graphs and those of PP-OCR have in common."""

import math
from typing import Any

OPSET = 18


def gelu(op: Any, x: Any) -> Any:
    """Multiplies in the order in which ONNX Runtime recognises GELU, and runs it as one kernel."""
    return op.Mul(op.Mul(x, op.Add(op.Erf(op.Div(x, math.sqrt(2))), 1.0)), 0.5)
