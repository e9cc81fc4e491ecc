"""The ranks of a run, and the few ways in which they agree."""

from dataclasses import dataclass
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

T = TypeVar("T")


@dataclass(frozen=True)
class DistributedContext:
    device: torch.device
    rank: int = 0
    size: int = 1

    @classmethod
    def current(cls, device: torch.device) -> "DistributedContext":
        if not dist.is_initialized():
            return cls(device)
        return cls(device, dist.get_rank(), dist.get_world_size())

    @property
    def can_be_recorded(self) -> bool:
        """Gloo, which workers that share a card must use, reduces on the host."""
        return self.size == 1 or dist.get_backend() == "nccl"

    def sum(self, tensor: Tensor) -> Tensor:
        if self.size > 1:
            dist.all_reduce(tensor)
        return tensor

    def gather(self, value: T) -> list[T]:
        """Every rank's value, on every rank."""
        values: list[Any] = [value] * self.size
        if self.size > 1:
            dist.all_gather_object(values, value)
        return values

    def first_fault(self, fault: str | None) -> str | None:
        """The same answer on every rank: a fault, if any of them has one."""
        return next(filter(None, self.gather(fault)), None)

    def copy_from_first(self, tensors: list[Tensor]) -> None:
        for tensor in tensors if self.size > 1 else ():
            dist.broadcast(tensor, 0)
