"""The Muon optimizer for hidden weight matrices, with fused AdamW for all other parameters.

Muon: Jordan et al., 2024; https://kellerjordan.github.io/posts/muon/
Scaling its update to that of AdamW: Liu et al., 2025; https://arxiv.org/abs/2502.16982
"""

from collections import defaultdict
from typing import Any

import torch
from torch import Tensor

from raytrain_ocr.training.torch_internals import foreach_copy_, foreach_mul_, foreach_sub_

# The coefficients of a polynomial whose iteration takes every singular value close to 1.
_NEWTON_SCHULZ = (3.4445, -4.7750, 2.0315)
_ITERATIONS = 5
# The size of a typical AdamW update, so that one learning rate suits both.
_UPDATE_RMS = 0.2


class Muon(torch.optim.AdamW):
    """Updates the parameter groups marked `orthogonal` by Muon, and leaves the others to AdamW.

    As with fused AdamW, the caller sets `grad_scale` and `found_inf` before each step.
    """

    grad_scale: Tensor
    found_inf: Tensor

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        for group in (group for group in self.param_groups if group.get("orthogonal")):
            by_shape = defaultdict(list)
            for parameter in group["params"]:
                by_shape[parameter.shape].append(parameter)
                if not self.state[parameter]:
                    self.state[parameter]["momentum_buffer"] = torch.zeros_like(parameter)
            for parameters in by_shape.values():
                self._update_together(parameters, group)
        return super().step(closure)

    def _update_together(self, parameters: list[Any], group: dict[str, Any]) -> None:
        """Updates parameters of one shape as a batch, which needs far fewer kernel launches."""
        applies = 1 - self.found_inf  # A skipped step multiplies every change by 0.
        momentum, lr = group["betas"][0], group["lr"] * applies
        weights = _channels_last(parameters)
        buffers = _channels_last([self.state[p]["momentum_buffer"] for p in parameters])
        gradients = torch.stack(_channels_last([p.grad for p in parameters]))
        gradients.mul_(applies / self.grad_scale).nan_to_num_(0, 0, 0)
        averages = torch.stack(buffers).lerp_(gradients, (1 - momentum) * applies)
        foreach_copy_(buffers, averages.unbind())

        updates = orthogonalize(gradients.lerp_(averages, momentum).flatten(2))
        updates *= lr * (_UPDATE_RMS * max(updates.shape[1:]) ** 0.5)
        foreach_mul_(weights, 1 - lr * group["weight_decay"])
        foreach_sub_(weights, updates.view(gradients.shape).unbind())
        for parameter in parameters:
            parameter.grad = None  # AdamW ignores a parameter without a gradient.


def _channels_last(tensors: list[Tensor]) -> list[Tensor]:
    """Returns views in memory order. The order of the columns does not change the update."""
    return [tensor.movedim(1, -1) for tensor in tensors]


def orthogonalize(matrices: Tensor) -> Tensor:
    """Orthogonalises matrices of (count, rows, columns) by Newton-Schulz iteration.

    Each iteration multiplies by a polynomial of the Gram matrix. So only that small square is
    iterated, and the wide matrix is multiplied once. This needs fp32.
    """
    if matrices.shape[1] > matrices.shape[2]:
        return orthogonalize(matrices.mT).mT.contiguous()
    x = matrices / (torch.linalg.matrix_norm(matrices, keepdim=True) + 1e-12)
    gram = x @ x.mT
    product = factor = _polynomial(gram)
    for _ in range(_ITERATIONS - 1):
        gram = factor @ gram @ factor
        factor = _polynomial(gram)
        product = factor @ product
    return product @ x


def _polynomial(gram: Tensor) -> Tensor:
    a, b, c = _NEWTON_SCHULZ
    result = torch.baddbmm(gram, gram, gram, beta=b, alpha=c)
    result.diagonal(dim1=1, dim2=2).add_(a)
    return result
