"""`doctor`, and the quick checks that `train` and `tune` make by themselves."""

import json
import os
import subprocess
import sys

import pytest
import torch
import yaml
from support import CPU, FAMILIES, small_config

from raytrain_ocr.networks.ctc import loss as ctc
from raytrain_ocr.orchestration.doctor import doctor
from raytrain_ocr.training.diagnostics import fast_path_checks, machine_checks
from raytrain_ocr.training.diagnostics.machine_checks import (
    Check,
    Driver,
    compiler_check,
    gpu_checks,
)

built_for_cuda = pytest.mark.skipif(not torch.version.cuda, reason="needs a build for CUDA")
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
    train, tune, found, status = map(json.loads, done.stdout.splitlines())
    assert (train, tune, status, found["ok"]) == (2, 2, 1, False), done.stderr
    assert done.stderr.count("cannot use its GPU: no NVIDIA driver answers") == 2
    assert "cluster.device=cpu" in done.stderr
    assert "Traceback" not in done.stderr and "Restarting" not in done.stderr
    checks = statuses(Check(**check) for check in found["nodes"][0]["checks"])
    assert (checks["driver"], checks["CUDA"], checks["storage"]) == ("failed", "failed", "ok")


@built_for_cuda
@pytest.mark.parametrize(
    ("cuda", "capability", "failed"),
    [((99, 0), (8, 9), None), ((11, 4), (8, 0), "driver"), ((99, 0), (3, 5), "build")],
)
def test_versions_explain_a_failed_operation(monkeypatch, cuda, capability, failed):
    monkeypatch.setattr(machine_checks, "_driver", lambda: Driver("1", cuda, {"X": capability}))
    monkeypatch.setattr(machine_checks, "_OPERATION", "print('no kernel image'); exit(1)")
    faults = [check.name for check in gpu_checks(quick=True) if check.status == "failed"]
    assert faults == ([failed, "CUDA"] if failed else [])
    assert gpu_checks(quick=False)[-1][:3] == ("CUDA", "failed", "no kernel image")
    monkeypatch.setattr(machine_checks, "_OPERATION", "print('it works all the same')")
    assert set(statuses(gpu_checks(quick=True)).values()) == {"ok"}


def test_missing_headers_and_a_missing_compiler_are_named(tmp_path, monkeypatch):
    if compiler_check(needed=True).status != "ok":
        pytest.skip("needs g++ and Python's headers")
    monkeypatch.setattr(machine_checks.sysconfig, "get_path", lambda _: str(tmp_path))
    headers = compiler_check(needed=True)
    assert (headers.status, "Python.h" in headers.detail) == ("slow", True)
    assert "python3-dev" in headers.fix
    monkeypatch.setitem(os.environ, "CXX", "no-such-compiler")
    assert compiler_check(needed=False)[1:] == (
        "unused",
        "no-such-compiler is not installed",
        "Install g++.",
    )


def test_a_wrong_fast_path_is_caught(tmp_path, lines, monkeypatch):
    monkeypatch.setattr("raytrain_ocr.training.hardware.TIMED_SECONDS", 0.01)
    plain = ctc._LogSum.backward
    monkeypatch.setattr(ctc._LogSum, "backward", lambda ctx, grad: plain(ctx, 9 * grad))
    monkeypatch.setattr(fast_path_checks, "decode_checked", lambda *_: 0)
    monkeypatch.setattr(
        "raytrain_ocr.networks.layers.Repeated.compile",
        lambda m: m.register_forward_hook(lambda *_: 1 / 0),
    )
    config = small_config(tmp_path, lines, train__compile=True)
    found = statuses(fast_path_checks.fast_path_checks(config, CPU))
    assert {found[name] for name in ("JPEG decoding", "CTC loss")} == {"failed"}
    assert found["compiled blocks"] == "slow"


@pytest.mark.gpu
@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@pytest.mark.parametrize("model", FAMILIES.values(), ids=FAMILIES)
def test_every_fast_path_passes_on_this_gpu(tmp_path, lines, model):
    config = small_config(tmp_path, lines, model)
    checks = [*gpu_checks(quick=False), *fast_path_checks.fast_path_checks(config, torch.device(0))]
    assert [check for check in checks if check.status in ("failed", "slow")] == []
