"""The README's jobs as whole commands, with nothing packed and nothing compiled beforehand."""

import random
import subprocess
import sys
import time
from dataclasses import replace
from functools import cache
from itertools import cycle, islice
from typing import Any

import torch
import torch.nn.functional as F
from harness import ROOT, Options, Run, apart, breakdown, timed
from peers import DEVICE, calls_per_second
from runs import empty_cache

from raytrain_ocr.networks.operations import convolve

FINE_TUNED_LINES, PREDICTED_LINES = 500, 100_000


def finetune(options: Options) -> str:
    return _described(_trained("finetune", options), "accuracy", "cer")


def receipts(options: Options) -> str:
    return _described(_trained("receipts", options), "accuracy", "cer")


def formulas(options: Options) -> str:
    return _described(_trained("formulas", options), "bleu")


def predict(options: Options) -> str:
    """A list repeats the training lines, so their files are in the operating system's cache."""
    count, folder = 64 if options.tiny else PREDICTED_LINES, options.data / "receipts"
    names = [row.partition("\t")[0] for row in (folder / "train.txt").read_text().splitlines()]
    listed = options.scratch / "to-predict.txt"
    listed.write_text("".join(f"{folder / name}\n" for name in islice(cycle(names), count)))
    models = {
        "PP-OCR": options.base,
        "fine-tuned": _trained("finetune", options).result["best_checkpoint"],
        "the nano": _trained("receipts", options).result["best_checkpoint"],
    }
    speeds = []
    for name, model in models.items():
        began = time.perf_counter()
        command = [sys.executable, "-m", "raytrain_ocr", "predict", model, listed]
        subprocess.run(command, stdout=subprocess.DEVNULL, check=True)
        speeds.append(f"{name} {count / (time.perf_counter() - began):,.0f}")
    return f"{', '.join(speeds)} lines/s"


def plans(options: Options) -> str:
    ours, library = (apart(_first_calls, function) for function in (convolve, F.conv2d))
    return f"{1000 * ours:.1f} ms, and {1000 * library:.1f} ms in `F.conv2d`"


def _first_calls(function: Any) -> float:
    """Returns the mean time of a depthwise convolution's two passes at a width that is new."""

    def seconds(width: int) -> float:
        x, weight = (
            torch.ones(shape, device=DEVICE, dtype=torch.bfloat16)
            .to(memory_format=torch.channels_last)
            .requires_grad_()
            for shape in [(8, 192, 6, width), (192, 1, 3, 3)]
        )
        options = None, (1, 1), (1, 1), (1, 1), 192
        return 1 / calls_per_second(lambda: function(x, weight, *options).sum().backward(), 0, 0)

    seconds(72)  # This loads the libraries.
    return sum(map(seconds, (80, 96, 112, 136, 160))) / 5


@cache
def _trained(name: str, options: Options) -> Run:
    changes: dict[str, Any] = {"train.batch_size": 8} if options.tiny else {}
    if name == "formulas":
        changes |= options.lists("formulas")
    elif name == "finetune":
        rows = (options.data / "receipts/train.txt").read_bytes().splitlines(True)
        few = options.scratch / "few.txt"
        few.write_bytes(b"".join(random.Random(0).sample(rows, FINE_TUNED_LINES)))
        changes |= {"train.init_from": options.base, "data.train": str(few)}
    recipe = replace(options, recipe=ROOT / f"experiments/{name}.yaml")
    return timed("train", recipe, name, changes, **empty_cache(options, name))


def _described(run: Run, *metrics: str) -> str:
    scores = ", ".join(f"{name} {run.result['metrics'][name]:.3f}" for name in metrics)
    return f"{scores}; steps take {breakdown(run)}"
