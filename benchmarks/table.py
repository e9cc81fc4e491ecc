"""Measures the results of benchmarks/README.md, and prints each beside its target."""

import argparse
import tempfile
import traceback
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import NamedTuple

import host
import jobs
import race
import runs
import step
import torch
from harness import ROOT, Options


class Row(NamedTuple):
    title: str
    target: str
    measure: Callable[[Options], str]
    needs_gpu: bool = True


def _step(name: str, peer: str, target: str) -> Row:
    title = f"Step on one GPU, {name}, against {peer} with AMP"
    return Row(title, target, partial(step.against_peer, name))


ROWS = {
    "plans": Row("A depthwise convolution at a new width on a GPU", "No set-up", jobs.plans),
    "finetune": Row(
        "`finetune.yaml` on 500 receipt lines", "25 s on an H100", jobs.finetune, False
    ),
    "receipts": Row("`receipts.yaml`", "30 s on an H100", jobs.receipts, False),
    "formulas": Row("`formulas.yaml` on one GPU", "BLEU 0.85 in 300 s", jobs.formulas),
    "predict": Row(
        "`predict` on 100,000 receipt lines on one GPU",
        "PP-OCR 5,000, the nano 20,000",
        jobs.predict,
    ),
    "L": _step("L", "OpenOCR", "2.8x"),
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
    "busy": Row(
        "The steps' share of 5 minutes on a GPU, with cold caches",
        "70%",
        race.steps_share_in_five_minutes,
    ),
    "headline": Row(
        "The steps' share of `svtr_tune.py` on the receipts, after `ray start`",
        "",
        host.headline,
        False,
    ),
    "short": Row(
        "A five-step run, against `import torch, ray; ray.init()`",
        "2.5 times",
        host.short_run,
        False,
    ),
    "share": Row("The steps' share of a 500-step run", "70%", host.steps_share, False),
    "ngrams": Row("The n-gram search's share of an evaluation", "20%", host.search_share, False),
    "loader": Row("The loader without its cache, by decoding processes", "", host.loader, False),
}


HEADER = "| Row | Measured | Target | Result |\n|---|---|---|---|"


def arguments(description: str | None) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description)
    recipe = ROOT / "experiments/receipts.yaml"
    parser.add_argument("data", type=Path, help="the folder that holds receipts/ and formulas/")
    parser.add_argument("overrides", nargs="*", metavar="key=value", help="for our side")
    parser.add_argument("--recipe", type=Path, default=recipe, help="our config for the receipts")
    parser.add_argument("--base", default="ppocrv6-small", help="the model to fine-tune")
    parser.add_argument(
        "--tiny", action="store_true", help="only check that the rows run, GPU or not"
    )
    return parser


def options_from(given: argparse.Namespace, scratch: Path, profiles: Path | None) -> Options:
    paths = given.data.resolve(), given.recipe.resolve()
    return Options(*paths, tuple(given.overrides), scratch, given.tiny, given.base, profiles)


def result_of(measure: Callable[[Options], str], options: Options) -> str:
    try:
        return "(tiny, so meaningless) " * options.tiny + measure(options)
    except Exception as error:  # The other rows are still worth having.
        traceback.print_exc()
        return f"failed: {str(error).strip().rpartition(chr(10))[2][:120]}"


def line(name: str, title: str, target: str, result: str) -> str:
    return f"| `{name}` | {title} | {target} | {result} |"


def main() -> int:
    parser = arguments(__doc__)
    parser.add_argument("--rows", nargs="+", choices=ROWS, default=list(ROWS))
    parser.add_argument("--profiles", type=Path, help="a folder for the step rows' kernel profiles")
    given, failed = parser.parse_intermixed_args(), False
    print(HEADER, flush=True)
    with tempfile.TemporaryDirectory() as scratch:
        options = options_from(given, Path(scratch), given.profiles)
        for name in given.rows:
            row, result = ROWS[name], "not measured"
            if given.tiny or not row.needs_gpu or torch.cuda.is_available():
                result = result_of(row.measure, options)
            failed |= result.startswith("failed")
            print(line(name, row.title, row.target, result), flush=True)
    return int(failed)


if __name__ == "__main__":
    raise SystemExit(main())
