"""The private parts of Ray that we use, because it has no public form of them.

A test checks each one, so that a new version of Ray cannot break them silently.
"""

from contextlib import AbstractContextManager
from unittest import mock

from ray._private import accelerators, state, utils, worker

from raytrain_ocr.runtime.process import cores_of_machine

HEAD_NODE = "node:__internal_head__"  # A resource that only the head node has.


def local_resources() -> dict[str, float]:
    """Returns the CPUs and GPUs of a private Ray. Ray itself ignores affinity and Slurm."""
    manager = accelerators.get_accelerator_manager_for_resource("GPU")
    gpus = manager.get_current_node_num_accelerators() if manager else 0
    visible = manager.get_current_process_visible_accelerator_ids() if manager else None
    return {
        "CPU": min(utils.get_num_cpus(), cores_of_machine()),
        "GPU": gpus if visible is None else min(gpus, len(visible)),
    }


def free_resources() -> dict[str, dict[str, float]]:
    """Returns the resources that nothing holds now, by the id of each live node."""
    return dict(state.available_resources_per_node())


def started_cluster_address() -> str | None:
    """Returns the address of the cluster that `ray start` has started on this machine, if any."""
    return utils.read_ray_address()


def has_core_worker() -> bool:
    """Returns False as soon as `ray.shutdown` has disconnected, while processes still end."""
    return hasattr(worker.global_worker, "core_worker")


def entrypoint_replaced(command: str) -> AbstractContextManager[object]:
    """Makes `ray.init` record `command` as the driver's command line."""
    return mock.patch.object(utils, "get_entrypoint_name", lambda: command)
