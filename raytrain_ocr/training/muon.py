"""Muon (Jordan et al., 2024) for hidden weight matrices, and fused AdamW for all else."""

from typing import Any

import torch
from torch import Tensor

# Of a polynomial that, iterated, takes every singular value close to 1.
_NEWTON_SCHULZ = (3.4445, -4.7750, 2.0315)
# The size of a typical AdamW update, so that one rate suits both.
_UPDATE_RMS = 0.2


class Muon(torch.optim.AdamW):
    """Updates the groups marked `orthogonal` itself. It unscales and skips as fused AdamW does."""

    grad_scale: Tensor
    found_inf: Tensor

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        applies = 1 - self.found_inf
        for group in (group for group in self.param_groups if group.get("orthogonal")):
            momentum, rate = group["betas"][0], group["lr"] * applies
            for parameter in group["params"]:
                gradient = (parameter.grad / self.grad_scale).nan_to_num_(0, 0, 0).mul_(applies)
                state = self.state[parameter]
                if not state:
                    state["momentum_buffer"] = torch.zeros_like(parameter)
                average = state["momentum_buffer"].lerp_(gradient, (1 - momentum) * applies)
                update = orthogonalize(gradient.lerp_(average, momentum).flatten(1))
                update *= rate * _UPDATE_RMS * max(update.shape) ** 0.5
                parameter.mul_(1 - rate * group["weight_decay"]).sub_(update.view(parameter.shape))
                parameter.grad = None  # So AdamW leaves it alone.
        return super().step(closure)


def orthogonalize(matrix: Tensor) -> Tensor:
    if matrix.shape[0] > matrix.shape[1]:
        return orthogonalize(matrix.T).T.contiguous()
    a, b, c = _NEWTON_SCHULZ
    x = matrix / (matrix.norm() + 1e-12)
    for _ in range(5):
        gram = x @ x.T
        x = torch.addmm(x, torch.addmm(gram, gram, gram, beta=b, alpha=c), x, beta=a)
    return x
