"""The checks that `doctor` makes of a machine and of each fast path."""

import os

import pytest
import torch
from support import CPU, FAMILIES, small_config

from raytrain_ocr.networks.ctc import loss as ctc
from raytrain_ocr.training.diagnostics import fast_path_checks, machine_checks
from raytrain_ocr.training.diagnostics.machine_checks import (
    Driver,
    compiler_check,
    gpu_checks,
)

built_for_cuda = pytest.mark.skipif(not torch.version.cuda, reason="needs a build for CUDA")


def statuses(checks):
    return {check.name: check.status for check in checks}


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


@pytest.mark.slow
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
