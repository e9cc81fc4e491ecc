"""An exponential moving average of the weights: what is validated, saved and used to read."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor, nn

_UPDATES, _LIVE = "average_updates", "live:"
WARM_UP = 9  # Early on, the average spans about the last tenth of the steps.


class Ema:
    def __init__(self, model: nn.Module, decay: float) -> None:
        """With a decay of 0 it holds nothing, and the live weights stand for it."""
        weights = model.state_dict() if decay else {}
        self._decay = decay
        self._live = {name: t for name, t in weights.items() if t.is_floating_point()}
        self._mean = [tensor.clone() for tensor in self._live.values()]
        self._updates = next(model.parameters()).new_zeros(())

    def update(self, skip: Tensor) -> None:
        if not self._decay:
            return
        self._updates.add_(~skip)
        share = (WARM_UP / (self._updates + WARM_UP)).clamp(min=1 - self._decay) * ~skip
        moves = torch._foreach_sub(list(self._live.values()), self._mean)
        torch._foreach_mul_(moves, share)
        torch._foreach_add_(self._mean, moves)

    @contextmanager
    def applied(self) -> Iterator[None]:
        """In place, since compiled and recorded code holds the weights by their address."""
        self._swap()
        try:
            yield
        finally:
            self._swap()

    def tensors(self) -> list[Tensor]:
        return [*self._mean, self._updates]

    def state(self) -> dict[str, Tensor]:
        """A checkpoint's weights are the average, so it is the live ones that go here."""
        live = {_LIVE + name: tensor for name, tensor in self._live.items()}
        return live | {_UPDATES: self._updates} if self._decay else {}

    def _swap(self) -> None:
        for live, mean in zip(self._live.values(), self._mean, strict=True):
            kept = live.clone()
            live.copy_(mean)
            mean.copy_(kept)
