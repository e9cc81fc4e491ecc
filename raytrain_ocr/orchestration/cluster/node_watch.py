"""Notices lost nodes, and limits how long a run or a search waits when it has none left."""

import logging
import math
import socket
import time
from typing import Any

from raytrain_ocr.config.schema import ClusterConfig
from raytrain_ocr.errors import RunError
from raytrain_ocr.orchestration.cluster.connection import live_nodes
from raytrain_ocr.orchestration.cluster.resources import Allocation

log = logging.getLogger(__name__)

WAIT_MINUTES = 10
POLL_SECONDS = 1.0
BLAME_SECONDS = 30.0  # For this long after a node is lost, a dead worker is put down to that.
ANSWER_SECONDS = 2.0


class NodeWatch:
    """Looks only at which nodes exist, so a busy cluster is never taken for one that is gone.

    Args:
        limited: If False, it never gives up.
    """

    def __init__(
        self, allocation: Allocation, cluster: ClusterConfig, limited: bool = True
    ) -> None:
        self._allocation, self._autoscale = allocation, cluster.autoscale
        by_default = math.inf if cluster.autoscale else WAIT_MINUTES
        minutes = by_default if cluster.wait_minutes == "auto" else cluster.wait_minutes
        self._minutes = minutes if limited else math.inf
        self._alive: set[str] = set()
        self._polled_at = self._lost_at = -math.inf
        self._gone_at: float | None = None
        self.has_given_up = False
        self.capacity = allocation.workers  # How many workers the nodes could hold, if idle.

    def poll(self) -> None:
        """Reads the list of nodes, at most once a second. Logs when a wait begins or ends."""
        now = time.monotonic()
        if self.has_given_up or now - self._polled_at < POLL_SECONDS:
            return
        nodes = {node["NodeID"]: node["Resources"] for node in live_nodes()}
        if self._alive - nodes.keys():
            self._lost_at = now
        self._alive, self._polled_at = set(nodes), now
        self.capacity = self._allocation.capacity(list(nodes.values()))

        # With an autoscaler, a run never shrinks, so it needs room for all of its workers.
        if self.capacity >= (self._allocation.workers if self._autoscale else 1):
            if self._gone_at is not None:
                log.info("A node has joined, so the work goes on.")
            self._gone_at = None
        elif self._gone_at is None:
            self._gone_at = now
            limit = f" up to {self._minutes:g} min" if self._minutes < math.inf else ""
            awaited = "the autoscaler to add nodes" if self._autoscale else "a node to return"
            log.warning(f"{self._shortage}. Waiting{limit} for {awaited}.")
        else:
            self.has_given_up = now - self._gone_at > 60 * self._minutes

    def raise_if_given_up(self) -> None:
        if self.has_given_up:
            raise RunError(
                f"{self._shortage}, and none has joined in {self._minutes:g} min "
                "(cluster.wait_minutes). When the nodes are back, the same command resumes."
            )

    def has_just_lost_a_node(self) -> bool:
        """Returns whether a lost node explains a worker that has just died."""
        self.poll()
        if time.monotonic() - self._lost_at < BLAME_SECONDS:
            return True
        return bool(self._alive - answering_nodes().keys())

    @property
    def _shortage(self) -> str:
        allocation = self._allocation
        size = f"of {allocation.cpus:g} CPU and {allocation.gpus:g} GPU"
        if self._autoscale:
            return f"The cluster has no node for {allocation.workers} worker(s) {size}"
        return f"No node is left that can hold a worker {size}"


def answering_nodes() -> dict[str, dict[str, float]]:
    """Returns each node's resources by its id. Ray itself lists a dead node for up to a minute."""
    return {node["NodeID"]: node["Resources"] for node in live_nodes() if _answers(node)}


def _answers(node: dict[str, Any]) -> bool:
    raylet = node["NodeManagerAddress"], node["NodeManagerPort"]
    try:
        socket.create_connection(raylet, ANSWER_SECONDS).close()
    except OSError:
        return False
    return True
