"""Checks that this machine can use its GPUs and compile code.

No check initialises CUDA in this process. Ray may give the process a GPU later, and CUDA reads
the list of visible GPUs only once.
"""

import os
import shutil
import subprocess
import sys
import sysconfig
import tempfile
from pathlib import Path
from typing import Literal, NamedTuple

import torch

from raytrain_ocr.errors import first_line
from raytrain_ocr.runtime.torch_internals import cuda_arch_flags

OPERATION_SECONDS = 90
_OPERATION = """
import torch
try:
    for index in range(max(torch.cuda.device_count(), 1)):
        ones = torch.ones(2, 8, 8, 8, device=f"cuda:{index}")
        total = torch.nn.functional.conv2d(ones @ ones, ones).sum().item()
        assert total == 4 * 8**4, f"GPU {index} computed a wrong result"
except Exception as error:
    print(error)
    raise SystemExit(1)
print(f"a product and a convolution on {index + 1} GPU(s)")
"""
_OTHER_BUILD = "install a build of PyTorch that suits it, from pytorch.org/get-started"
_OR_THE_CPU = "Or set cluster.device=cpu."

# `slow`: training works, but without a fast path. `unused`: training here does not need it.
Status = Literal["ok", "failed", "slow", "unused"]


class Check(NamedTuple):
    name: str
    status: Status
    detail: str
    fix: str = ""


class Driver(NamedTuple):
    version: str
    cuda: tuple[int, int]  # The newest CUDA version that it supports.
    gpus: dict[str, tuple[int, int]]  # The compute capability of each kind.


def gpu_checks(quick: bool) -> list[Check]:
    """Checks the versions of the driver and of PyTorch, and then runs a real GPU operation.

    The operation decides, and the versions explain a failure. With `quick`, the operation is left
    out if the versions match.
    """
    try:
        driver = _driver()
        checks = [_check_driver(driver, torch.version.cuda), _check_build(driver.gpus)]
    except Exception as error:  # NVIDIA's library is absent, or gets no answer.
        fix = (
            "Install NVIDIA's driver; in a container, pass the GPUs in and have its libraries on "
            f"LD_LIBRARY_PATH. {_OR_THE_CPU}"
        )
        missing = Check("driver", "failed", f"no NVIDIA driver answers ({first_line(error)})", fix)
        checks = [missing, _check_build({})]
    if quick and all(check.status == "ok" for check in checks):
        return checks
    operation = _check_operation()
    if operation.status == "ok":  # Versions mislead with AMD, or NVIDIA's compatibility package.
        checks = [check._replace(status="ok", fix="") for check in checks]
    return [*checks, operation]


def _driver() -> Driver:
    import pynvml

    pynvml.nvmlInit()
    try:
        handles = map(pynvml.nvmlDeviceGetHandleByIndex, range(pynvml.nvmlDeviceGetCount()))
        gpus = {
            pynvml.nvmlDeviceGetName(handle): pynvml.nvmlDeviceGetCudaComputeCapability(handle)
            for handle in handles
        }
        cuda = pynvml.nvmlSystemGetCudaDriverVersion()
        return Driver(pynvml.nvmlSystemGetDriverVersion(), (cuda // 1000, cuda % 1000 // 10), gpus)
    finally:
        pynvml.nvmlShutdown()


def _check_driver(driver: Driver, built_for: str | None) -> Check:
    detail = f"{driver.version}, for CUDA up to {driver.cuda[0]}.{driver.cuda[1]}"
    if built_for and driver.cuda[0] < int(built_for.split(".")[0]):
        fix = f"Upgrade the driver, or {_OTHER_BUILD}. {_OR_THE_CPU}"
        return Check("driver", "failed", f"{detail}, but PyTorch needs CUDA {built_for}", fix)
    return Check("driver", "ok", detail)


def _check_build(gpus: dict[str, tuple[int, int]]) -> Check:
    build, fix = f"PyTorch {torch.__version__}", f"To use this GPU, {_OTHER_BUILD}. {_OR_THE_CPU}"
    if not torch.version.cuda:
        return Check("build", "failed", f"{build} is not built for CUDA", fix)
    flags = cuda_arch_flags()
    built = [divmod(int(flag[3:].rstrip("af")), 10) for flag in flags if flag.startswith("sm_")]
    for name, (major, minor) in gpus.items():
        if not any(code[0] == major and code[1] <= minor for code in built):
            detail = f"{build} has no code for the {name} (sm_{major}{minor})"
            return Check("build", "failed", detail, fix)
    return Check("build", "ok", f"{build}, for {', '.join(gpus) or 'CUDA'}")


def _check_operation() -> Check:
    fix = f"Check that nvidia-smi shows the GPUs, with free memory. {_OR_THE_CPU}"
    status, printed = _run([sys.executable, "-W", "ignore", "-c", _OPERATION])
    return Check("CUDA", "failed", printed, fix) if status else Check("CUDA", "ok", printed)


def compiler_check(needed: bool) -> Check:
    """Builds a tiny Python extension, as Triton and `torch.compile` both do."""
    status: Status = "slow" if needed else "unused"
    compiler = os.environ.get("CXX", "g++")
    if not shutil.which(compiler):
        return Check("compiler", status, f"{compiler} is not installed", "Install g++.")
    with tempfile.TemporaryDirectory() as scratch:
        source = Path(scratch, "probe.cpp")
        source.write_text("#include <Python.h>\n")
        headers = f"-I{sysconfig.get_path('include')}"
        failed, printed = _run([compiler, "-shared", headers, str(source), "-o", f"{source}.so"])
    if failed:
        detail = printed.removeprefix(str(source))
        return Check("compiler", status, detail, "Install Python's headers (Debian: python3-dev).")
    return Check("compiler", "ok", f"{compiler}, with Python's headers")


def _run(command: list[str]) -> tuple[int, str]:
    """Returns the exit status and the first line of output."""
    try:
        done = subprocess.run(command, capture_output=True, text=True, timeout=OPERATION_SECONDS)
    except subprocess.TimeoutExpired:
        return 1, f"no answer in {OPERATION_SECONDS} s"
    printed = (done.stdout or done.stderr).strip().partition("\n")[0][:200]
    return done.returncode, printed or f"exit status {done.returncode}"
