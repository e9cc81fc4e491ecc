"""A CTC model as an ONNX graph, traced from its `infer`."""

import onnx
from torch import Tensor, nn

from raytrain_ocr.config import ImageConfig
from raytrain_ocr.data.loading.batch import Images
from raytrain_ocr.networks.recognizer import Recognizer
from raytrain_ocr.networks.tracing import image_inputs, trace


def logits_graph(model: Recognizer, image: ImageConfig) -> onnx.ModelProto:
    """Returns the graph from `pixels` and `extents` to `logits`, (batch, frames, classes)."""
    return trace(_Logits(model), image_inputs(image), ["logits"])


class _Logits(nn.Module):
    def __init__(self, model: Recognizer) -> None:
        super().__init__()
        self.model = model

    def forward(self, pixels: Tensor, extents: Tensor) -> Tensor:
        (logits,) = self.model.infer(Images(pixels, extents))
        return logits
