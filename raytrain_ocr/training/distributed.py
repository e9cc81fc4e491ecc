"""The ranks of a run, and the collective operations that keep them in agreement."""

from dataclasses import dataclass
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

T = TypeVar("T")


@dataclass(frozen=True)
class DistributedContext:
    """One rank's place in a run. With a single rank, every collective is a no-op."""

    device: torch.device
    rank: int = 0
    world_size: int = 1
    gpu_share: float = 1.0  # The part of its GPU's memory that this rank may use.

    @classmethod
    def current(cls, device: torch.device, gpu_share: float = 1.0) -> "DistributedContext":
        if not dist.is_initialized():
            return cls(device, gpu_share=gpu_share)
        return cls(device, dist.get_rank(), dist.get_world_size(), gpu_share)

    @property
    def on_gpu(self) -> bool:
        return self.device.type == "cuda"

    @property
    def supports_cuda_graphs(self) -> bool:
        """Workers that share a GPU use Gloo, whose all-reduce runs on the host."""
        return self.on_gpu and (self.world_size == 1 or dist.get_backend() == "nccl")

    def all_reduce(self, tensor: Tensor) -> Tensor:
        """Sums the tensor over the ranks, in place."""
        if self.world_size > 1:
            dist.all_reduce(tensor)
        return tensor

    def all_gather(self, value: T) -> list[T]:
        """Returns every rank's value, in the order of the ranks."""
        values: list[Any] = [value] * self.world_size
        if self.world_size > 1:
            dist.all_gather_object(values, value)
        return values

    def first_error(self, error: str | None) -> str | None:
        """Returns the error of the first rank that has one, so that all ranks react alike."""
        return next(filter(None, self.all_gather(error)), None)

    def broadcast(self, tensors: list[Tensor]) -> None:
        """Overwrites the tensors with those of the first rank."""
        for tensor in tensors if self.world_size > 1 else ():
            dist.broadcast(tensor, 0)
