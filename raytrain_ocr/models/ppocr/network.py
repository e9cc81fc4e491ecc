"""A trainable network that is described by data: the shapes of its weights, and its operators."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from raytrain_ocr.models.ppocr.definition import INPUT, Graph
from raytrain_ocr.models.ppocr.operators import OPERATORS
from raytrain_ocr.networks.layers import Repeated
from raytrain_ocr.runtime.torch_internals import foreach_copy_, foreach_mul, foreach_mul_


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

    def scaled_weights(self, dtype: torch.dtype) -> tuple[Tensor, ...]:
        """Returns the weights as the operations use them."""
        return tuple(_Scaled.apply(self.scales, dtype, *self.weights))

    def forward(self, pixels: Tensor, weights: Sequence[Tensor]) -> Tensor:
        """Maps (batch, 3, height, width) to (batch, frames, dim), with `scaled_weights`."""
        values: dict[str, Any] = {f"w{index}": weight for index, weight in enumerate(weights)}
        values[INPUT] = result = pixels
        for index, (operator, arguments, attributes) in enumerate(self.operations):
            inputs = [values[a] if isinstance(a, str) else a for a in arguments]
            values[f"y{index}"] = result = OPERATORS[operator](*inputs, **attributes)
            for name in self._expired[index]:  # Otherwise prediction would keep every activation.
                del values[name]
        return result


class _Scaled(torch.autograd.Function):
    """Scales and casts all weights in a few kernels, where autograd would take four for each."""

    @staticmethod
    def forward(ctx: Any, scales: list[float], dtype: torch.dtype, *weights: Tensor) -> Any:
        scaled = list(foreach_mul(weights, scales))
        if dtype != weights[0].dtype:
            scaled = _copied(scaled, like=weights, dtype=dtype)
        ctx.trained = [index for index, weight in enumerate(weights) if weight.requires_grad]
        ctx.scales, ctx.weights = scales, weights
        ctx.mark_non_differentiable(
            *(new for new, old in zip(scaled, weights, strict=True) if not old.requires_grad)
        )
        ctx.set_materialize_grads(False)
        return tuple(scaled)

    @staticmethod
    def backward(ctx: Any, *grad_outputs: Tensor) -> Any:
        given, like, scales = (
            [each[index] for index in ctx.trained]
            for each in (grad_outputs, ctx.weights, ctx.scales)
        )
        gradients = _copied(given, like, like[0].dtype)
        foreach_mul_(gradients, scales)
        by_index = dict(zip(ctx.trained, gradients, strict=True))
        return None, None, *map(by_index.get, range(len(grad_outputs)))


def _copied(tensors: Sequence[Tensor], like: Sequence[Tensor], dtype: torch.dtype) -> list[Tensor]:
    copies = [torch.empty_like(tensor, dtype=dtype) for tensor in like]
    foreach_copy_(copies, list(tensors))
    return copies
