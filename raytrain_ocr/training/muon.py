"""The Muon optimizer for hidden weight matrices, with fused AdamW for all other parameters.

Muon: Jordan et al., 2024; https://kellerjordan.github.io/posts/muon/
Scaling its update to that of AdamW: Liu et al., 2025; https://arxiv.org/abs/2502.16982
"""

from collections import defaultdict
from itertools import chain
from typing import Any

import torch
from torch import Tensor

from raytrain_ocr.networks.operations import multiply
from raytrain_ocr.runtime.torch_internals import foreach_copy_, foreach_mul_, foreach_sub_

# The coefficients of x, x^3 and x^5 in each iteration. Each polynomial is the flattest on the range
# that those before it leave (Amsel et al., 2025; https://arxiv.org/abs/2505.16932), with a margin
# of 2% for rounding. Four take every singular value from 0.0025 to 1 into 0.64 to 1.18, which is
# about as close as the usual five.
_NEWTON_SCHULZ = (
    (4.0582, -11.0012, 7.7306),
    (4.0582, -11.0012, 7.7306),
    (4.0149, -10.6725, 7.4547),
    (4.1629, -8.8324, 5.7067),
)
# The size of a typical AdamW update, so that one learning rate suits both.
_UPDATE_RMS = 0.2


class Muon(torch.optim.AdamW):
    """Updates the parameter groups that have `orthogonal` by Muon, and the others by AdamW.

    That key gives the type in which the updates are orthogonalised.

    As with fused AdamW, the caller sets `grad_scale` and `found_inf` before each step.
    """

    grad_scale: Tensor
    found_inf: Tensor

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        for group in self.param_groups:
            if group.get("orthogonal") and group["params"]:
                self._update(group)
        return super().step(closure)

    def _update(self, group: dict[str, Any]) -> None:
        """Works on one flat tensor, and on all matrices of a shape at once, to save launches."""
        by_shape = defaultdict(list)
        for parameter in group["params"]:
            by_shape[len(parameter), parameter[0].numel()].append(parameter)
            if not self.state[parameter]:
                self.state[parameter]["momentum_buffer"] = torch.zeros_like(parameter)
        parameters = list(chain(*by_shape.values()))
        weights = _channels_last(parameters)
        buffers = _channels_last([self.state[p]["momentum_buffer"] for p in parameters])

        applies = 1 - self.found_inf  # A skipped step multiplies every change by 0.
        momentum, lr = group["betas"][0], group["lr"] * applies
        gradients = _flat(_channels_last([p.grad for p in parameters]))
        gradients.mul_(applies / self.grad_scale).nan_to_num_(0, 0, 0)
        averages = _flat(buffers).lerp_(gradients, (1 - momentum) * applies)
        foreach_copy_(buffers, _split(averages, like=buffers))

        updates = gradients.lerp_(averages, momentum)
        sizes = [len(members) * rows * columns for (rows, columns), members in by_shape.items()]
        # A tall matrix is orthogonalised as its transpose, together with the wide ones.
        wide = defaultdict(list)
        for (rows, columns), flat in zip(by_shape, updates.split(sizes), strict=True):
            matrices = flat.view(-1, rows, columns)
            wide[max(rows, columns), min(rows, columns)].append(
                matrices.mT if rows > columns else matrices
            )
        for (longer, shorter), stacks in wide.items():
            counts = list(map(len, stacks))
            together = updates.new_empty(sum(counts), shorter, longer)
            foreach_copy_(together.split(counts), stacks)  # `cat` transposes on one thread.
            results = orthogonalize(together, group["orthogonal"]).split(counts)
            for result, stack in zip(results, stacks, strict=True):
                torch.mul(result, _UPDATE_RMS * longer**0.5, out=stack)
        if group["weight_decay"]:
            foreach_mul_(weights, 1 - lr * group["weight_decay"])
        foreach_sub_(weights, _split(updates.mul_(lr), like=weights))
        for parameter in parameters:
            parameter.grad = None  # AdamW ignores a parameter without a gradient.


def _channels_last(tensors: list[Tensor]) -> list[Tensor]:
    """Returns views in memory order. The order of the columns does not change the update."""
    return [tensor.movedim(1, -1) for tensor in tensors]


def _flat(tensors: list[Tensor]) -> Tensor:
    return torch.cat([tensor.flatten() for tensor in tensors])


def _split(flat: Tensor, like: list[Tensor]) -> list[Tensor]:
    return list(map(Tensor.view_as, flat.split([tensor.numel() for tensor in like]), like))


def orthogonalize(matrices: Tensor, dtype: torch.dtype) -> Tensor:
    """Orthogonalises wide fp32 matrices, (count, rows, columns), by Newton-Schulz in `dtype`.

    Each iteration multiplies by a polynomial of the Gram matrix. In fp32, only that small square is
    iterated, and the wide matrix is multiplied once. In bf16, that would amplify rounding errors.
    """
    norms = torch.linalg.matrix_norm(matrices, keepdim=True) + 1e-12
    x = torch.div(matrices, norms, out=torch.empty_like(matrices, dtype=dtype))
    if dtype != torch.float32:
        for a, b, c in _NEWTON_SCHULZ:
            gram = x @ x.mT
            x = torch.baddbmm(x, torch.baddbmm(gram, gram, gram, beta=b, alpha=c), x, beta=a)
        return x
    gram = multiply(x, x.mT)
    product = factor = _polynomial(gram, *_NEWTON_SCHULZ[0])
    for coefficients in _NEWTON_SCHULZ[1:]:
        gram = multiply(multiply(factor, gram), factor)
        factor = _polynomial(gram, *coefficients)
        product = multiply(factor, product)
    return multiply(product, x)


def _polynomial(gram: Tensor, a: float, b: float, c: float) -> Tensor:
    result = multiply(gram, gram).mul_(c).add_(gram, alpha=b)
    result.diagonal(dim1=1, dim2=2).add_(a)
    return result
