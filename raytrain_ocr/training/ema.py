"""An exponential moving average (EMA) of the weights, for validation and checkpoints."""

from collections.abc import Iterator
from contextlib import contextmanager

from torch import Tensor, nn

from raytrain_ocr.runtime.torch_internals import foreach_add_, foreach_mul_, foreach_sub

_UPDATES, _LIVE = "average_updates", "live:"  # These are names in stored checkpoints.
WARM_UP = 9  # Early on, the average spans about the last tenth of the steps.


class Ema:
    def __init__(self, model: nn.Module, decay: float) -> None:
        """With a decay of 0 there is no average, and the live weights are used instead."""
        weights = model.state_dict() if decay else {}
        self._decay = decay
        # A tied weight has two names, and must be swapped only once.
        distinct = {t.data_ptr(): (name, t) for name, t in weights.items() if t.is_floating_point()}
        self._live = dict(distinct.values())
        self._mean = [tensor.clone() for tensor in self._live.values()]
        self._updates = next(model.parameters()).new_zeros(())

    def update(self, skip: Tensor) -> None:
        """Moves the average towards the live weights, unless the boolean scalar `skip` is true."""
        if not self._decay:
            return
        self._updates.add_(~skip)
        share = (WARM_UP / (self._updates + WARM_UP)).clamp(min=1 - self._decay) * ~skip
        moves = foreach_sub(list(self._live.values()), self._mean)
        foreach_mul_(moves, share)
        foreach_add_(self._mean, moves)

    @contextmanager
    def applied(self) -> Iterator[None]:
        """Swaps the average into the model. It copies in place, as CUDA graphs hold addresses."""
        self._swap()
        try:
            yield
        finally:
            self._swap()

    def tensors(self) -> list[Tensor]:
        return [*self._mean, self._updates]

    def state(self) -> dict[str, Tensor]:
        """Returns the live weights, since a checkpoint stores the average as its model."""
        live = {_LIVE + name: tensor for name, tensor in self._live.items()}
        return live | {_UPDATES: self._updates} if self._decay else {}

    def _swap(self) -> None:
        for live, mean in zip(self._live.values(), self._mean, strict=True):
            kept = live.clone()
            live.copy_(mean)
            mean.copy_(kept)
