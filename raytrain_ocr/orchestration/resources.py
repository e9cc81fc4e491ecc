"""Shares the cluster among workers and trials, and refuses what can never fit."""

import math
from dataclasses import dataclass, replace

from raytrain_ocr.config.schema import ClusterConfig
from raytrain_ocr.errors import InputError

# Each node's resources, as Ray lists them.
Nodes = list[dict[str, float]]

MAX_CPUS_PER_GPU_WORKER = 8
AUTOSCALED_CONCURRENCY = 4
WORKER_BYTES = 3 * 2**30  # PyTorch, activations and decoded images.


@dataclass(frozen=True)
class Layout:
    workers: int  # Of one run or trial.
    cpus: float  # Of one worker.
    gpus: float
    concurrency: int = 1

    @property
    def threads(self) -> int:
        return max(int(self.cpus), 1)

    @property
    def per_worker(self) -> dict[str, float]:
        return {kind: n for kind, n in {"CPU": self.cpus, "GPU": self.gpus}.items() if n}

    def capacity(self, nodes: Nodes) -> int:
        """How many such workers the nodes hold."""

        def held(node: dict[str, float]) -> int:
            by_cpu = _times(self.cpus, node.get("CPU", 0)) if self.cpus else math.inf
            by_gpu = _times(self.gpus, 1) * node.get("GPU", 0) if self.gpus else math.inf
            return int(min(by_cpu, by_gpu))

        return sum(map(held, nodes))


def uses_gpu(cluster: ClusterConfig, nodes: Nodes) -> bool:
    return any(n.get("GPU") for n in nodes) if cluster.device == "auto" else cluster.device == "gpu"


def lay_out(
    cluster: ClusterConfig, nodes: Nodes, trials: int | None = None, concurrency: int | str = "auto"
) -> Layout:
    """For one run or, given `trials`, a search. A search prefers many trials to many workers."""
    gpus = cluster.gpus_per_worker if uses_gpu(cluster, nodes) else 0
    fewest_cpus = cluster.cpus_per_worker
    smallest = Layout(1, (0 if gpus else 1) if fewest_cpus == "auto" else fewest_cpus, gpus)
    capacity = smallest.capacity(nodes)

    workers = cluster.workers
    if workers == "auto":
        every_device = sum(int(node.get("GPU", 0)) for node in nodes) if gpus else 1
        workers = 1 if trials else max(min(every_device, capacity), 1)
    if workers > capacity and not cluster.autoscale:
        cpus, cards = (sum(node.get(kind, 0) for node in nodes) for kind in ("CPU", "GPU"))
        raise InputError(
            f"{workers} workers of {smallest.cpus:g} CPU and {gpus:g} GPU each can never fit: the "
            f"cluster has {cpus:g} CPUs and {cards:g} GPUs on {len(nodes)} node(s), which hold "
            f"{capacity}. Change cluster.workers, cluster.device or cluster.cpus_per_worker; if "
            "the cluster adds nodes on demand, set cluster.autoscale=true."
        )

    room = max(capacity // workers, AUTOSCALED_CONCURRENCY if cluster.autoscale else 1)
    if isinstance(concurrency, int):
        room = concurrency if cluster.autoscale else min(concurrency, room)
    elif not cluster.autoscale and (memory := sum(node.get("memory", 0) for node in nodes)):
        room = min(room, max(int(memory / WORKER_BYTES / workers), 1))
    layout = replace(smallest, workers=workers, concurrency=min(room, trials or 1))
    if cluster.cpus_per_worker != "auto":
        return layout
    most = MAX_CPUS_PER_GPU_WORKER if gpus else int(max(node.get("CPU", 0) for node in nodes))
    wider = (replace(layout, cpus=cpus) for cpus in range(most, 0, -1))
    return next((w for w in wider if w.capacity(nodes) >= workers * layout.concurrency), layout)


def _times(part: float, whole: float) -> int:
    return int(whole / part + 1e-9)
