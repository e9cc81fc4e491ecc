"""Connecting to Ray, and the private parts of Ray that we use."""

import platform
import subprocess
import sys

import pytest
import ray
from ray._private.utils import check_version_info

from raytrain_ocr import RunError
from raytrain_ocr.orchestration.cluster import ray_internals
from raytrain_ocr.orchestration.cluster.connection import connected


def test_ray_has_the_resources_that_we_predict(cluster):
    resources = ray.cluster_resources()
    assert ray_internals.local_resources() == {k: resources.get(k, 0) for k in ("CPU", "GPU")}
    assert resources[ray_internals.HEAD_NODE] == 1
    assert ray_internals.has_core_worker()
    assert ray_internals.free_resources()[ray.get_runtime_context().get_node_id()]["memory"] > 0


def test_a_started_cluster_is_found_by_its_address_file(tmp_path, monkeypatch):
    monkeypatch.setenv("RAY_TMPDIR", str(tmp_path))
    assert ray_internals.started_cluster_address() is None
    (tmp_path / "ray").mkdir(exist_ok=True)
    ray._private.utils.write_ray_address("127.0.0.1:6379")
    assert ray_internals.started_cluster_address() == "127.0.0.1:6379"


def test_a_cluster_of_another_ray_or_python_is_refused_with_both_versions(monkeypatch):
    theirs = {"ray_version": "2.9.3", "python_version": "3.10.1"}
    monkeypatch.setattr(ray, "init", lambda **_: check_version_info(theirs, "this node"))
    monkeypatch.setattr(ray, "is_initialized", lambda: False)
    monkeypatch.setattr(ray, "shutdown", lambda: None)
    with pytest.raises(RunError) as raised, connected("auto"):
        pass
    assert "Ray: 2.9.3 Python: 3.10.1" in str(raised.value)
    assert f"Ray: {ray.__version__} Python: {platform.python_version()}" in str(raised.value)


@pytest.mark.slow
@pytest.mark.parametrize("limit", [["taskset", "1"], ["env", "SLURM_CPUS_ON_NODE=1"]])
def test_a_private_ray_takes_only_the_cores_of_its_job(limit):
    script = (
        "import ray; from raytrain_ocr.orchestration.cluster.connection import connected\n"
        "with connected('local', for_ray_train=False): print(ray.cluster_resources()['CPU'])"
    )
    assert float(subprocess.check_output([*limit, sys.executable, "-c", script])) == 1
