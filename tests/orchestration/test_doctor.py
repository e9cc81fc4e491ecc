"""`doctor`, and the quick checks that `train` and `tune` make by themselves."""

import json
import subprocess
import sys

import pytest
import torch
import yaml
from support import small_config

from raytrain_ocr.orchestration.doctor import doctor
from raytrain_ocr.training.diagnostics.machine_checks import (
    Check,
)

without_a_gpu = pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine with no GPU")


def statuses(checks):
    return {check.name: check.status for check in checks}


@pytest.mark.usefixtures("cluster")
def test_two_workers_reduce_and_try_the_fast_paths(tmp_path, lines):
    found = doctor(small_config(tmp_path, lines, cluster__workers=2, train__precision="bf16"))
    checks = [Check(**check) for check in found["nodes"][0]["checks"]]
    passed = {name for name, status in statuses(checks).items() if status == "ok"}
    assert found["ok"]
    assert passed >= {"code", "storage", "all-reduce", "half precision", "CTC loss"}
    assert statuses(checks)["CUDA graph"] == "unused"
    assert not list(tmp_path.iterdir())


@pytest.mark.usefixtures("cluster")
@pytest.mark.parametrize(
    ("change", "name"), [({"cluster__workers": 5000}, "workers"), ({"storage": "file"}, "storage")]
)
def test_a_failure_comes_with_its_fix(tmp_path, lines, change, name):
    (tmp_path / "file").touch()
    storage = tmp_path / change.get("storage", "")
    found = doctor(small_config(storage, lines, cluster__workers=change.get("cluster__workers", 1)))
    (failed,) = (check for check in found["nodes"][0]["checks"] if check["status"] == "failed")
    assert (found["ok"], failed["name"]) == (False, name)
    assert name in failed["fix"]


@pytest.mark.slow
@without_a_gpu
def test_a_gpu_that_only_ray_believes_in_gets_one_message(tmp_path, lines):
    config = small_config(tmp_path, lines, cluster__device="auto")
    (tmp_path / "config.yaml").write_text(yaml.safe_dump(config.public()))
    script = """
import ray, sys
from raytrain_ocr.cli.commands import app
ray.init("local", num_gpus=1, include_dashboard=False, logging_level="ERROR", log_to_driver=False)
for command in (["train"], ["tune"], ["doctor", "--json"]):
    print(app([*command, "config.yaml"], standalone_mode=False))
"""
    done = subprocess.run(
        [sys.executable, "-c", script], cwd=tmp_path, capture_output=True, text=True
    )
    assert len(done.stdout.splitlines()) == 4, done.stdout + done.stderr
    train, tune, found, status = map(json.loads, done.stdout.splitlines())
    assert (train, tune, status, found["ok"]) == (2, 2, 1, False), done.stderr
    assert done.stderr.count("cannot use its GPU: no NVIDIA driver answers") == 2
    assert "cluster.device=cpu" in done.stderr
    assert "Traceback" not in done.stderr and "Restarting" not in done.stderr
    checks = statuses(Check(**check) for check in found["nodes"][0]["checks"])
    assert (checks["driver"], checks["CUDA"], checks["storage"]) == ("failed", "failed", "ok")
