"""A PyTorch module to an ONNX graph whose sizes stay free."""

import logging
import warnings
from typing import NamedTuple

import onnx
import torch
from torch import Tensor, nn

from raytrain_ocr.config import ImageConfig

OPSET = 18


class Input(NamedTuple):
    example: Tensor  # No free side may be 1, which the tracer would take for a constant.
    free: dict[int, str]  # The sides that may vary, and their names.


def image_inputs(image: ImageConfig) -> dict[str, Input]:
    heights, widths = zip(*image.sizes, strict=True)
    size = max(heights), max(widths)
    free = {0: "batch", 2: "width"} | ({1: "height"} if len(set(heights)) > 1 else {})
    return {
        "pixels": Input(torch.zeros(2, *size, image.channels, dtype=torch.uint8), free),
        "extents": Input(torch.tensor([size, size]), {0: "batch"}),
    }


def trace(module: nn.Module, inputs: dict[str, Input], outputs: list[str]) -> onnx.ModelProto:
    shapes = torch.export.ShapesCollection()
    for example, free in inputs.values():
        shapes[example] = dict.fromkeys(free, torch.export.Dim.DYNAMIC)
    examples = tuple(example for example, _ in inputs.values())
    for name in ("torch.onnx", "onnxscript", "onnx_ir"):  # Their remarks are not for our users.
        logging.getLogger(name).setLevel(logging.ERROR)
    with warnings.catch_warnings(action="ignore"), torch.no_grad():
        program = torch.onnx.export(
            module.eval(),
            examples,
            input_names=list(inputs),
            output_names=outputs,
            dynamic_shapes=shapes.dynamic_shapes(module, examples),
            opset_version=OPSET,
            verbose=False,
        )
    assert program
    model = program.model_proto
    # The tracer's notes hold paths of this machine, and shapes that are true of the example alone.
    del model.graph.value_info[:]
    for part in (model.graph, *model.graph.node, *model.graph.input, *model.graph.output):
        del part.metadata_props[:]
    for value, (_, free) in zip(model.graph.input, inputs.values(), strict=True):
        for side, name in free.items():
            value.type.tensor_type.shape.dim[side].dim_param = name
    return model
