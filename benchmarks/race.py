"""Whole trainings on the receipts beside OpenOCR's, timed from the start of each command."""

import math
import os
import subprocess
import sys
import time
from functools import cache
from pathlib import Path
from typing import NamedTuple

from harness import Options, Run, breakdown, timed
from runs import empty_cache

from raytrain_ocr import load_config

PEER_EPOCHS = 20
BUDGET_SECONDS = 300


class Score(NamedTuple):
    seconds: float
    length: int  # Our steps, or the peer's epochs.
    accuracy: float


def time_to_accuracy(options: Options) -> str:
    ours = _ours(options, None)
    print(f"Ours: {ours}", file=sys.stderr)  # In case the peer fails.
    goal = max(_theirs(options, None), key=lambda score: score.accuracy)
    peer = f"{goal.accuracy:.1%}, which OpenOCR reads after {goal.seconds:,.0f} s"
    for score in ours:
        if score.accuracy >= goal.accuracy:
            return f"{goal.seconds / score.seconds:.2f}x: {score.seconds:,.0f} s to {peer}"
    best = max(score.accuracy for score in ours)
    return f"not reached: {best:.1%} in {ours[-1].seconds:,.0f} s, against {peer}"


def errors_in_equal_time(options: Options) -> str:
    """A first run gives each side's pace, so that its whole schedule fits the time."""
    errors = []
    for side in (_ours, _theirs):
        length, budget = _length_that_fits(side(options, None), options)
        scores = side(options, length)
        errors.append(1 - max((s.accuracy for s in scores if s.seconds <= budget), default=0))
    ours, theirs = errors
    return f"{1 - ours / theirs:.0%} fewer: {ours:.1%} of the lines wrong against {theirs:.1%}"


def steps_share_in_five_minutes(options: Options) -> str:
    return breakdown(_our_run(options, _length_that_fits(_ours(options, None), options)[0]))


def _length_that_fits(paced: list[Score], options: Options) -> tuple[int, float]:
    """And the seconds that it must fit."""
    budget = 1.2 * paced[-1].seconds if options.tiny else BUDGET_SECONDS
    middle, last = paced[(len(paced) - 1) // 2], paced[-1]
    pace = (last.length - middle.length) / (last.seconds - middle.seconds)
    length = max(int(last.length + pace * (0.95 * budget - last.seconds)), 2)
    return min(length, 2 * last.length) if options.tiny else length, budget


@cache
def _our_run(options: Options, steps: int | None) -> Run:
    """With nothing packed and nothing compiled beforehand, and every validation a full one."""
    length = steps or load_config(options.recipe, options.receipts("race", {})).train.steps
    name, changes = f"race-{steps}", {"train.steps": steps} if steps else {}
    changes |= {"train.validate_every": math.ceil(length / 8)} if length else {}
    return timed("train", options, name, changes, **empty_cache(options, name))


def _ours(options: Options, steps: int | None) -> list[Score]:
    validated = [log for log in _our_run(options, steps).logs if "val/accuracy" in log.metrics]
    return [Score(log.seconds, log.step, log.metrics["val/accuracy"]) for log in validated]


@cache
def _theirs(options: Options, epochs: int | None) -> list[Score]:
    folder = options.scratch / f"openocr-{epochs}"
    folder.mkdir()
    epochs = epochs or (2 if options.tiny else PEER_EPOCHS)
    lists = options.lists("receipts")
    if options.tiny:
        lists["data.train"] = str(options.head(options.data / "receipts/train.txt", 2))
        lists["data.val"] = lists["data.train"]
    script = Path(__file__).with_name("openocr_training.py")
    arguments = [*lists.values(), epochs, 2 if options.tiny else 128]
    # Given several GPUs, OpenOCR expects a process for each.
    first_gpu = {"CUDA_VISIBLE_DEVICES": os.environ.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0]}
    began = time.time()
    done = subprocess.run(
        [sys.executable, script, *map(str, arguments)],
        cwd=folder,
        env=os.environ | first_gpu,
        capture_output=True,
        text=True,
    )
    if done.returncode:
        raise RuntimeError(f"OpenOCR failed:\n{done.stderr[-2000:]}")
    rows = [map(float, row.split()) for row in (folder / "scores.txt").read_text().splitlines()]
    return [Score(at - began, epoch, accuracy) for epoch, (at, accuracy) in enumerate(rows, 1)]
