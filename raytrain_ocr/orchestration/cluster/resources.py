"""Shares the cluster among workers and trials, and refuses what can never fit."""

import math
from dataclasses import dataclass, replace

from raytrain_ocr.config.schema import ClusterConfig, Config
from raytrain_ocr.errors import InputError

# Each node's resources, as Ray lists them.
Nodes = list[dict[str, float]]

MAX_CPUS_PER_GPU_WORKER = 8
AUTOSCALED_CONCURRENCY = 4
MAX_TRIALS_PER_CARD = 4
SMALL_PARAMETERS = 10_000_000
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
    cluster: ClusterConfig,
    nodes: Nodes,
    trials: int | None = None,
    concurrency: int | str = "auto",
    small: bool = False,
) -> Layout:
    """For one run or, given `trials`, a search. A search prefers many trials to many workers."""
    gpus = cluster.gpus_per_worker if uses_gpu(cluster, nodes) else 0
    if gpus == "auto":
        gpus = _card_share(cluster, nodes, trials, concurrency) if trials and small else 1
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


def is_small(config: Config, parameters: int) -> bool:
    """Whether a search's trials leave most of a card idle, and will fit in a part of its memory."""
    sized_by_hand = config.train.micro_batch_size != "auto"
    varies = any(key.startswith(("model.", "train.micro_batch")) for key in config.tune.space)
    return parameters < SMALL_PARAMETERS and not sized_by_hand and not varies


def _card_share(cluster: ClusterConfig, nodes: Nodes, trials: int, concurrency: int | str) -> float:
    """Trials share only as far as they outnumber the cards, and each still gets a CPU."""
    with_cards = [node for node in nodes if node.get("GPU")]
    if not with_cards or cluster.autoscale or cluster.workers not in ("auto", 1):
        return 1
    cards, cpus, memory = (sum(n.get(k, 0) for n in with_cards) for k in ("GPU", "CPU", "memory"))
    cpus_each = 1 if cluster.cpus_per_worker == "auto" else cluster.cpus_per_worker
    wanted = min(trials, concurrency) if isinstance(concurrency, int) else trials
    held = min(cpus // cpus_each, memory // WORKER_BYTES if memory else math.inf)
    per_card = min(MAX_TRIALS_PER_CARD, math.ceil(wanted / cards), max(held // cards, 1))
    return round(1 / per_card, 2)


def _times(part: float, whole: float) -> int:
    return int(whole / part + 1e-9)
