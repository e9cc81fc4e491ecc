"""Connects the ranks of a run. Ranks on one node use only loopback, since PyTorch has no login."""

import os
import socket
from datetime import timedelta
from typing import Any

import ray.train
import torch.distributed as dist
from ray.train.torch import TorchConfig

_LOOPBACK = "127.0.0.1"
_RayBackend: Any = TorchConfig().backend_cls
_servers: list[dist.TCPStore] = []  # A store stops serving when nothing refers to it.


class LoopbackTorchConfig(TorchConfig):
    @property
    def backend_cls(self) -> Any:
        return _Backend


class _Backend(_RayBackend):
    def on_start(self, worker_group: Any, backend_config: TorchConfig) -> None:
        if len(set(worker_group.execute(lambda: ray.get_runtime_context().get_node_id()))) > 1:
            super().on_start(worker_group, backend_config)
        else:
            worker_group.execute(_join, backend_config, worker_group.execute_single(0, _serve))


def _serve() -> int:
    """Starts the store at which the ranks meet, and returns its port."""
    # PyTorch's own socket listens on every interface, whatever address it is given.
    listener = socket.create_server((_LOOPBACK, 0))
    port: int = listener.getsockname()[1]
    _servers.append(
        dist.TCPStore(_LOOPBACK, port, is_master=True, master_listen_fd=listener.detach())
    )
    return port


def _join(config: TorchConfig, port: int) -> None:
    # The first interface is the loopback one: `lo` on Linux, and `lo0` on macOS.
    os.environ["GLOO_SOCKET_IFNAME"] = os.environ["NCCL_SOCKET_IFNAME"] = socket.if_indextoname(1)
    context, timeout = ray.train.get_context(), timedelta(seconds=config.timeout_s)
    dist.init_process_group(
        config.backend,
        store=dist.TCPStore(_LOOPBACK, port, timeout=timeout),
        rank=context.get_world_rank(),
        world_size=context.get_world_size(),
        timeout=timeout,
    )
