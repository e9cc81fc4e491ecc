"""Prints the table of docs/performance.md, with each row's target."""

import argparse
import tempfile
import traceback
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import NamedTuple

import race
import runs
import step
import torch
from harness import Options


class Row(NamedTuple):
    title: str
    target: str
    measure: Callable[[Options], str]
    needs_gpu: bool = True


def _step(name: str, peer: str, target: str) -> Row:
    title = f"Step on one GPU, {name}, against {peer} with AMP"
    return Row(title, target, partial(step.against_peer, name))


ROWS = {
    "L": _step("L", "OpenOCR", "4x"),
    "Tzh": _step("Tzh", "OpenOCR", "5x"),
    "Ten": _step("Ten", "OpenOCR", "5x"),
    "F": _step("F", "pix2tex", "4x"),
    "accuracy": Row(
        "Time on one GPU to OpenOCR's 20-epoch accuracy", "5x sooner", race.time_to_accuracy
    ),
    "errors": Row(
        "Wrong lines after 5 minutes on one GPU, against OpenOCR",
        "20% fewer",
        race.errors_in_equal_time,
    ),
    "cpu": Row("Step on two CPU cores, Tzh, against OpenOCR", "2x", step.on_two_cores, False),
    "run": Row("A whole run on Ray, against our bare step", "0.9 or more", runs.whole_run, False),
    "gap": Row("Gap between one-worker trials", "3 s, no second compile", runs.trial_gap, False),
    "search": Row("A 16-trial search on one GPU, against 16 whole runs", "5x", runs.search),
    "start": Row("Command to first step on a GPU, with warm caches", "20 s", runs.first_step),
}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    recipe = Path(__file__).parent.parent / "experiments/receipts.yaml"
    parser.add_argument("data", type=Path, help="the folder that holds receipts/ and formulas/")
    parser.add_argument("overrides", nargs="*", metavar="key=value", help="for our side")
    parser.add_argument("--rows", nargs="+", choices=ROWS, default=list(ROWS))
    parser.add_argument("--recipe", type=Path, default=recipe, help="our config for the receipts")
    parser.add_argument(
        "--tiny", action="store_true", help="only check that the rows run, GPU or not"
    )
    given, failed = parser.parse_intermixed_args(), False
    print("| Row | Measured side by side | Target | Result |\n|---|---|---|---|", flush=True)
    with tempfile.TemporaryDirectory() as scratch:
        paths = given.data.resolve(), given.recipe.resolve()
        options = Options(*paths, tuple(given.overrides), Path(scratch), given.tiny)
        for name in given.rows:
            row, result = ROWS[name], "not measured"
            try:
                if given.tiny or not row.needs_gpu or torch.cuda.is_available():
                    result = "(tiny, so meaningless) " * given.tiny + row.measure(options)
            except Exception:  # The other rows are still worth having.
                traceback.print_exc()
                result, failed = "failed", True
            print(f"| `{name}` | {row.title} | {row.target} | {result} |", flush=True)
    return int(failed)


if __name__ == "__main__":
    raise SystemExit(main())
