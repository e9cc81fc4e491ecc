"""All that a first look at a GPU needs, within a time limit. `make bench-gpu` runs it.

What needs no clock runs first, side by side. Each row is then timed alone, and the table in the
output folder is written again after each, so that a failure or the limit loses only that row.
"""

import multiprocessing
import platform
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import redirect_stderr
from functools import partial
from pathlib import Path

import step
import table
import torch
from harness import ROOT, Options, apart

# Each row's most, as a share of the limit. They add up to over 1, since few rows need their most.
SHARES = {
    "start": 0.15, "L": 0.12, "Tzh": 0.1, "Ten": 0.1, "F": 0.15, "headline": 0.2, "accuracy": 1,
}  # fmt: skip
PREPARING_SHARE = 0.27


def prepare(options: Options, out: Path, seconds: float) -> list[str]:
    """Runs the GPU tests, and fills the compiler's cache for each workload. Returns table rows."""

    def tests() -> None:
        command = [sys.executable, "-m", "pytest", "-m", "gpu", "-p", "no:cacheprovider"]
        with (out / "tests.log").open("w") as log:
            subprocess.run(command, cwd=ROOT, stdout=log, stderr=log, timeout=seconds, check=True)

    workloads = [*step.WORKLOADS, step.FORMULAS]
    with ThreadPoolExecutor(len(workloads) + 1) as threads:
        tested = threads.submit(tests)
        compiled = {name: threads.submit(apart, step.warm_up, name, options) for name in workloads}
        wait(compiled.values(), seconds)
        for process in multiprocessing.active_children():
            process.kill()  # What it has compiled so far is in the cache.
    for name, future in compiled.items():
        if error := future.exception():
            print(f"Preparing {name} did not finish: {error!r}", file=sys.stderr)
    printed = (out / "tests.log").read_text().strip().rpartition("\n")[2].strip("= ")
    result = f"failed: {printed}" if tested.exception() else printed
    return [table.line("tests", "The tests that need a GPU", "All pass", result)]


def within(seconds: float, measure: Callable[[Options], str], options: Options) -> str:
    def out_of_time(*_: object) -> None:
        raise TimeoutError(f"out of time after {seconds:.0f} s")

    if seconds < 1:
        raise TimeoutError("no time was left")
    signal.signal(signal.SIGALRM, out_of_time)
    signal.alarm(int(seconds))
    try:
        return measure(options)
    finally:
        signal.alarm(0)


def main() -> int:
    parser = table.arguments(__doc__)
    parser.add_argument("--out", type=Path, default=Path("build/bench-gpu"))
    parser.add_argument("--minutes", type=float, default=8)
    given, began = parser.parse_intermixed_args(), time.monotonic()
    if not (given.tiny or step.ON_GPU):
        parser.error("PyTorch finds no GPU. To check the set-up on a CPU, add --tiny.")
    limit, out = 60 * given.minutes, given.out.resolve()
    out.mkdir(parents=True, exist_ok=True)
    device = torch.cuda.get_device_name() if step.ON_GPU else f"{platform.machine()} CPU"
    lines = [f"{device}, PyTorch {torch.__version__}\n", table.HEADER]

    def add(*new: str) -> None:
        lines.extend(new)
        (out / "table.md").write_text("\n".join(lines) + "\n")
        print(f"{time.monotonic() - began:4.0f} s", *new, flush=True)

    with tempfile.TemporaryDirectory() as scratch:
        options = table.options_from(given, Path(scratch), profiles=out)
        with (out / "prepare.log").open("w") as log, redirect_stderr(log):
            add(*prepare(options, out, PREPARING_SHARE * limit))
        for name, share in SHARES.items():
            row, seconds = table.ROWS[name], min(share * limit, began + limit - time.monotonic())
            with (out / f"{name}.log").open("w") as log, redirect_stderr(log):
                result = table.result_of(partial(within, seconds, row.measure), options)
            add(table.line(name, row.title, row.target, result))
    print(f"The table, the logs and the kernel profiles are in {out}.")
    return int(any("| failed" in line for line in lines))


if __name__ == "__main__":
    raise SystemExit(main())
