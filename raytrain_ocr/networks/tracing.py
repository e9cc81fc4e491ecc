"""Traces a PyTorch module to an ONNX graph with dynamic sizes."""

import logging
import warnings
from collections.abc import Callable
from typing import Any, NamedTuple

import onnx
import torch
from onnxscript import opset18
from torch import Tensor, nn

from raytrain_ocr.config import ImageConfig
from raytrain_ocr.data.loading.batch import Images
from raytrain_ocr.networks.network import Network
from raytrain_ocr.networks.opset import OPSET, gelu
from raytrain_ocr.networks.plugin_faults import blaming

op: Any = opset18  # Its annotations are for scripts, and do not fit traced values.


def _gelu(x: Any, approximate: str = "none") -> Any:
    assert approximate == "none"
    return gelu(op, x)


def _power(x: Any, exponent: float) -> Any:
    """Squares by multiplying. `Pow` would take a sixth of a small model's time."""
    return op.Mul(x, x) if exponent == 2 else op.Pow(x, op.CastLike(float(exponent), x))


_TRANSLATIONS: dict[Any, Any] = {
    torch.ops.aten.gelu.default: _gelu,
    torch.ops.aten.pow.Tensor_Scalar: _power,
}


class Input(NamedTuple):
    example: Tensor  # No dynamic axis may have size 1, which the tracer treats as a constant.
    dynamic_axes: dict[int, str]  # The axes whose size may vary, and their names.


def image_inputs(image: ImageConfig) -> dict[str, Input]:
    """Returns the inputs `pixels`, (batch, height, width, channels), and `extents`, (batch, 2)."""
    heights, widths = zip(*image.sizes, strict=True)
    size = max(heights), max(widths)
    dynamic_axes = {0: "batch", 2: "width"} | ({1: "height"} if len(set(heights)) > 1 else {})
    return {
        "pixels": Input(torch.zeros(2, *size, image.channels, dtype=torch.uint8), dynamic_axes),
        "extents": Input(torch.tensor([size, size]), {0: "batch"}),
    }


def trace_prediction(
    model: Network, predict: Callable[[Images], Any], outputs: list[str], any_width: bool
) -> onnx.ModelProto:
    """Returns the graph from `pixels` and `extents` to the tensors that `predict` returns."""
    # The example is narrow, because the tracer goes through a recurrent layer frame by frame.
    narrow = max(min(width for _, width in model.image.sizes), 64)
    sizes = [(height, min(width, narrow)) for height, width in model.image.sizes]
    inputs = image_inputs(model.image.model_copy(update={"sizes": sizes}))
    if not any_width:
        del inputs["pixels"].dynamic_axes[2]
    with blaming(model.config, "cannot be traced by torch.onnx.export"):
        try:
            return trace(_Prediction(model, predict), inputs, outputs)
        except torch.onnx.OnnxExporterError as error:  # Its own message is only advice.
            raise error.__cause__ or error from None


class _Prediction(nn.Module):
    def __init__(self, model: Network, predict: Callable[[Images], Any]) -> None:
        super().__init__()
        self.model, self.predict = model, predict

    def forward(self, pixels: Tensor, extents: Tensor) -> Any:
        return self.predict(Images(pixels, extents))


def trace(module: nn.Module, inputs: dict[str, Input], outputs: list[str]) -> onnx.ModelProto:
    """Returns the graph of `module`, with its inputs and outputs named in the given order."""
    shapes = torch.export.ShapesCollection()
    for example, dynamic_axes in inputs.values():
        shapes[example] = dict.fromkeys(dynamic_axes, torch.export.Dim.DYNAMIC)
    examples = tuple(example for example, _ in inputs.values())
    for name in ("torch.onnx", "onnxscript", "onnx_ir"):  # Their warnings would confuse users.
        logging.getLogger(name).setLevel(logging.ERROR)
    with warnings.catch_warnings(action="ignore"), torch.no_grad():
        program = torch.onnx.export(
            module.eval(),
            examples,
            input_names=list(inputs),
            output_names=outputs,
            dynamic_shapes=shapes.dynamic_shapes(module, examples),
            opset_version=OPSET,
            custom_translation_table=_TRANSLATIONS,
            verbose=False,
        )
    assert program
    model = program.model_proto
    # The tracer's metadata holds this machine's paths, and shapes that fit only the example.
    del model.graph.value_info[:]
    for part in (model.graph, *model.graph.node, *model.graph.input, *model.graph.output):
        del part.metadata_props[:]
    for value, (_, dynamic_axes) in zip(model.graph.input, inputs.values(), strict=True):
        for axis, name in dynamic_axes.items():
            value.type.tensor_type.shape.dim[axis].dim_param = name
    return model
