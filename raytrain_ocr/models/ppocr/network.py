"""A trainable network that is described by data: the shapes of its weights, and its operators."""

from typing import Any

import torch
from torch import Tensor, nn

from raytrain_ocr.config.ppocr_graph import INPUT, Graph
from raytrain_ocr.models.layers import Repeated
from raytrain_ocr.models.ppocr.operators import OPERATORS


class Network(Repeated):
    """Runs the operations of a `Graph` in order."""

    compile_cost = 8

    def __init__(self, graph: Graph) -> None:
        super().__init__()
        self.weights = nn.ParameterList(torch.randn(shape) for shape in graph.weights)
        self.scales, self.operations = graph.scales, graph.operations
        last_uses = {
            name: index
            for index, operation in enumerate(self.operations)
            for name in operation.arguments
            if isinstance(name, str)
        }
        self._expired: list[list[str]] = [[] for _ in self.operations]
        for name, index in last_uses.items():
            self._expired[index].append(name)

    def forward(self, pixels: Tensor) -> Tensor:
        """Maps (batch, 3, height, width) to (batch, frames, dim)."""
        scaled = map(torch.mul, self.weights, self.scales)
        values: dict[str, Any] = {f"w{index}": weight for index, weight in enumerate(scaled)}
        values[INPUT] = result = pixels
        for index, (operator, arguments, attributes) in enumerate(self.operations):
            inputs = [values[a] if isinstance(a, str) else a for a in arguments]
            values[f"y{index}"] = result = OPERATORS[operator](*inputs, **attributes)
            for name in self._expired[index]:  # Otherwise prediction would keep every activation.
                del values[name]
        return result
